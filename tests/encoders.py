"""Tiny Hugging Face models in folders, so that no test needs the hub."""

import json

import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "film", "book", "toy"]
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def bert(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **SMALL)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return str(folder)


def vit(folder):
    """With a head and no pooling layer, as published ones are."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    processor = {"image_processor_type": "BitImageProcessor", "resample": 3}
    processor |= {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    processor |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def reviews(n=96):
    """Texts, labels and domains."""
    labels = [("bad", "good")[i % 2] for i in range(n)]
    domains = [("film", "book", "toy")[3 * i // n] for i in range(n)]
    return [f"{'a ' * (i % 5)}{labels[i]} {domains[i]}" for i in range(n)], labels, domains
