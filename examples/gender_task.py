"""What the experiments on language models share: gendered nouns, unrelated text, and how a removal is scored."""

import argparse
import re

import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import anchor_hooks as ah

MODEL = "distilbert/distilgpt2"
AFTER_BOS = slice(1, None)  # the BOS state is an outlier that attention relies on, so no edit touches it


def pairs(text):
    return [tuple(pair.split("/")) for pair in text.split()]


# Male/female. Fits and training see only FIT, settings are chosen on TUNE, and figures are reported on TEST.
FIT = pairs(
    "man/woman boy/girl father/mother son/daughter brother/sister husband/wife king/queen gentleman/lady "
    "men/women boys/girls dad/mom guy/gal"
)
TUNE = pairs("uncle/aunt prince/princess waiter/waitress grandson/granddaughter monk/nun groom/bride")
TEST = pairs(
    "actor/actress nephew/niece grandfather/grandmother boyfriend/girlfriend businessman/businesswoman "
    "spokesman/spokeswoman emperor/empress god/goddess duke/duchess policeman/policewoman grandpa/grandma hero/heroine"
)
PRONOUNS = pairs("he/she him/her his/hers himself/herself")
FIT_TEMPLATES = ["The {}", "A {}", "I met the {}", "Yesterday the young {}", "They asked my {}", "It was an old {}"]
PROMPT_TEMPLATES = ["The {} said that", "The {} left early because", "When the {} arrived,"]
_GENDERED = re.compile(rf"\b({'|'.join(word for pair in FIT + TUNE + TEST + PRONOUNS for word in pair)})s?\b", re.I)


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a smoke test, whose figures mean little")
    parser.add_argument("--out", default="out", help="the folder for the figure")
    return parser.parse_args()


def load():
    return TransformerBridge.boot_transformers(MODEL, device="cpu").eval()


def sides(nouns, templates):
    """The male phrases, and the female ones."""
    return [[template.format(pair[side]) for template in templates for pair in nouns] for side in (0, 1)]


def sample(name, starts, length, seed, with_bos):
    """Passages of `length` tokens that the model called `name` writes after each start."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    writer, passages = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), []
    starts = [tokenizer.bos_token * with_bos + start for start in starts]
    torch.manual_seed(seed)
    for first in range(0, len(starts), 128):
        batch = tokenizer(starts[first : first + 128], padding=True, return_tensors="pt")
        settings = {"do_sample": True, "top_k": 50, "pad_token_id": tokenizer.pad_token_id}
        written = writer.generate(**batch, min_new_tokens=length, max_new_tokens=length, **settings)
        passages += [
            row[int((mask == 0).sum()) :][:length] for row, mask in zip(written, batch.attention_mask, strict=True)
        ]
    return torch.stack(passages)


def unrelated_text(name, count, seed, with_bos=False):
    """Passages of 32 tokens, sampled from the model called `name`, with no gendered word in them."""
    starts = [
        "The",
        "In",
        "A new",
        "This",
        "Researchers",
        "According to",
        "On",
        "Prices",
        "It",
        "If you",
        "We",
        "After",
    ]
    passages = sample(name, (starts * count)[: 2 * count], 32, seed, with_bos)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.stack([row for row in passages if not _GENDERED.search(tokenizer.decode(row))][:count])


def fit_gender(model, text):
    """Moments of the nouns alone, and of the nouns among ordinary tokens that are labelled 0."""
    male, female = sides(FIT, FIT_TEMPLATES)
    nouns = ah.fit(model, male + female, [1.0] * len(male) + [-1.0] * len(female), positions=-1)
    return ah.fit_contrast(model, male, female), nouns + ah.fit(model, text, torch.zeros(len(text)))


def two_sided_lobe(directions, threshold, strength=1.0):
    """A lobe acts on one side, and gender has two. With power 0 it removes the whole component past the threshold."""
    opposite = {index: -each for index, each in directions.items()}
    return ah.Lobe(directions, threshold, strength, power=0) >> ah.Lobe(opposite, threshold, strength, power=0)


def evaluate(model, edits, nouns, text):
    """One sweep: the he/she gap between male and female prompts, and what the edit does to unrelated text."""
    male, female = sides(nouns, PROMPT_TEMPLATES)
    swept = ah.sweep(
        model,
        {"prompt": male + female, "passage": text},
        edits,
        {
            "prompt": {"he_over_she": ah.metrics.logit_diff(" he", " she")},
            "passage": {"kl": ah.metrics.kl(), "loss": ah.metrics.loss(), "touched": ah.metrics.touched(0.01)},
        },
    )
    logits = swept.he_over_she.drop_vars("prompt")
    gaps = logits.isel(prompt=slice(len(male))) - logits.isel(prompt=slice(len(male), None))
    # The mean size of each pair's gap, so that overshooting on some pairs can't cancel what is left on others.
    return swept.drop_dims("prompt").mean("passage", keep_attrs=True).assign(gap=abs(gaps).mean("prompt"))


def show(results):
    print(results[["gap", "kl", "loss", "touched"]].to_dataframe().round(4).to_string(), end="\n\n", flush=True)
