"""sentence-transformers' trainer, with a loss that replays its forwards inside a backward."""

import random
import string
import sys
import tempfile

import torch
import torch.distributed as dist
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import BertConfig, BertModel, BertTokenizer
from weights import saving_weights

WIDTH = 16
WORDS = list(string.ascii_lowercase)


def tiny_bert(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
    )
    BertModel(config).save_pretrained(folder)
    return SentenceTransformer(modules=[Transformer(folder), Pooling(WIDTH)], device="cpu")


def pairs(count):
    chance = random.Random(0)
    anchors = [chance.sample(WORDS, 6) for _ in range(count)]
    positives = [chance.sample(words, 3) for words in anchors]
    columns = {"anchor": anchors, "positive": positives}
    return Dataset.from_dict({name: list(map(" ".join, rows)) for name, rows in columns.items()})


with tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    model = tiny_bert(folder)
    arguments = SentenceTransformerTrainingArguments(
        output_dir=folder,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_static_graph="--static-graph" in sys.argv,
        per_device_train_batch_size=6,
        max_steps=6,
        optim="sgd",  # Adam would hide a wrong scale, and magnify rounding.
        learning_rate=0.1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    trainer = SentenceTransformerTrainer(model, arguments, train_dataset=pairs(72), loss=loss)
    with saving_weights(model):
        trainer.train()
dist.barrier()
dist.destroy_process_group()
