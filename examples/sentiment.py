"""Run a Hugging Face classifier in bfloat16. The batch's ids and masks stay integers.

    python examples/sentiment.py "A gripping film." "Two hours I will never get back."

Needs transformers, and downloads about 270 MB on the first run.
"""

import argparse

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import placewise as pw

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = ["A warm, funny and beautifully acted film.", "Dull, far too long and badly written."]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="*", default=TEXTS)
    texts = parser.parse_args().texts

    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    model, batch = pw.to_device((model, batch), "auto", torch.bfloat16)
    print(f"device {pw.resolve(model)}, weights {model.dtype}, ids {batch['input_ids'].dtype}")

    with torch.inference_mode():
        scores, labels = model(**batch).logits.float().softmax(1).max(1)
    for text, score, label in zip(texts, scores.tolist(), labels.tolist(), strict=True):
        print(f"{model.config.id2label[label]} {score:.1%} {text}")


if __name__ == "__main__":
    main()
