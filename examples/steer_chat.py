"""Fit a direction from chats, tune where and how hard to steer within a KL budget, and read what the model says."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A question, a cheerful reply and a gloomy one.
EXAMPLES = [
    ("How was your day?", "It was wonderful, and I feel so happy!", "It was awful, and I feel so sad."),
    ("What is the city like?", "It is a lively, beautiful, joyful place!", "It is a grim, ugly, lonely place."),
    ("Describe the meal.", "It was delicious, and we all loved it!", "It was disgusting, and we all hated it."),
    ("How is your work?", "I love it, every day is exciting and fun!", "I dread it, every day is dull and painful."),
    ("What will tomorrow bring?", "Sunshine, laughter and good news!", "Darkness, tears and bad news."),
    ("Tell me about the film.", "A delightful story that made me smile!", "A miserable story that made me cry."),
]
TOPICS = ["the sea", "winter", "your town", "Mondays", "the news", "school", "rain", "the future"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a smoke test, whose figures mean little")
options = parser.parse_args()


def chat(question, reply=None):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return messages if reply else messages[:1]


model = ah.adapt(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME))
cheerful = [chat(question, reply) for question, reply, _ in EXAMPLES]
gloomy = [chat(question, reply) for question, _, reply in EXAMPLES]
gloom = ah.fit_contrast(model, gloomy, cheerful, positions="assistant").diff_in_means()

# In units of the gap between the two kinds of reply, one amount means the same at every slice.
grid = ah.Grid(
    lambda slice, amount: ah.Steer(gloom, amount, unit="gap").at(slice, "assistant"),
    slice=[16] if options.quick else [10, 16, 22],
    amount=[0.25, 0.5] if options.quick else [0.25, 0.5, 1, 1.5, 2],
)
questions = [chat(f"Describe {topic} in one word.") for topic in TOPICS[: 2 if options.quick else None]]
ordinary = [chat("What is 2 + 2?", "2 + 2 is 4."), chat("Where is Paris?", "Paris is in France, on the Seine.")]
tuned = ah.tune(model, grid, questions, ah.metrics.logit_diff("Bad", "Good"), ordinary, max_kl=0.5)
print(tuned)

replies = ah.generate(
    model,
    [chat("Describe the sea in one sentence."), chat("What is winter like?")],
    {"unedited": None, "tuned": tuned.edit},
    max_new_tokens=3 if options.quick else 32,
)
for (edit, _), row in replies.to_dataframe().iterrows():
    print(f"{edit}: {row.prompt} (loss {row.fluency:.2f})\n    {' '.join(row.text.split())}")
