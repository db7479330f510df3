"""Fit a direction from chats on a plain transformers model, steer only the reply, and print what it says."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER, AMOUNT = 16, 60.0
# A question, a cheerful reply and a gloomy one.
EXAMPLES = [
    ("How was your day?", "It was wonderful, and I feel so happy!", "It was awful, and I feel so sad."),
    ("What is the city like?", "It is a lively, beautiful, joyful place!", "It is a grim, ugly, lonely place."),
    ("Describe the meal.", "It was delicious, and we all loved it!", "It was disgusting, and we all hated it."),
    ("How is your work?", "I love it, every day is exciting and fun!", "I dread it, every day is dull and painful."),
    ("What will tomorrow bring?", "Sunshine, laughter and good news!", "Darkness, tears and bad news."),
    ("Tell me about the film.", "A delightful story that made me smile!", "A miserable story that made me cry."),
]
QUESTIONS = ["Describe the sea in one sentence.", "What is winter like?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=32, help="the longest reply")
options = parser.parse_args()


def chat(question, reply=None):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return messages if reply else messages[:1]


model = ah.adapt(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME))
cheerful = [chat(question, reply) for question, reply, _ in EXAMPLES]
gloomy = [chat(question, reply) for question, _, reply in EXAMPLES]
cheer = ah.fit_contrast(model, cheerful, gloomy, positions="assistant", slices=LAYER).diff_in_means()

for name, amount in {"unedited": 0, "cheerful": AMOUNT, "gloomy": -AMOUNT}.items():
    with ah.Steer(cheer, amount).at(positions="assistant").applied(model):
        replies = model.generate([chat(each) for each in QUESTIONS], max_new_tokens=options.tokens, do_sample=False)
    for question, reply in zip(QUESTIONS, replies, strict=True):
        print(f"{name}: {question}\n    {' '.join(reply.split())}")
