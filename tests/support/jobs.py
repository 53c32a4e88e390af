"""Five fine-tuning jobs that stock DDP cannot run, on small models of the real architectures.

`python -m support.jobs`, from tests/, records the traces that the golden tests read.
"""

import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import peft
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.functional import logsigmoid, mse_loss

from gradplan import PlannedDataParallel

VOCABULARY = 96
IMAGE_TOKEN = VOCABULARY - 1
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER = SIZES | {"vocab_size": VOCABULARY, "num_attention_heads": 2, "num_key_value_heads": 2}
REENTRANT = {"use_reentrant": True}


@dataclass
class Job:
    model: Callable
    loss: Callable
    ddp_options: dict = field(default_factory=dict)
    """How the job's trainer set up stock DDP."""
    scales_loss: bool = False


def tokens(rank):
    return torch.randint(1, IMAGE_TOKEN, (2, 9 + rank))


def with_lora(model, **options):
    """The adapters start non-zero, so that the first step gives all of them a real gradient."""
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    model.activation_checkpointing_enable(REENTRANT)
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options)).train()


def qlora_vla():
    """Like OpenVLA, it reads the vision tower's last layer but one, so the last never trains."""
    vision = SIZES | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=transformers.LlamaConfig(**DECODER, use_cache=False),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
        vision_feature_layer=-2,
    )
    importlib.import_module("bitsandbytes")  # For a plain error on a host without it.
    four_bit = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    with tempfile.TemporaryDirectory() as folder:
        # Not save_pretrained, which writes on rank 0 alone.
        config.save_pretrained(folder)
        weights = transformers.LlavaForConditionalGeneration(config).state_dict()
        safetensors.torch.save_file(weights, f"{folder}/model.safetensors")
        model = transformers.LlavaForConditionalGeneration.from_pretrained(
            folder, quantization_config=four_bit, device_map=torch.get_default_device()
        )
    assert any(parameter.dtype == torch.uint8 for parameter in model.parameters())
    return with_lora(model)


def action_loss(net, rank, index):
    ids = torch.cat([torch.full((2, 4), IMAGE_TOKEN), tokens(rank)], dim=1)
    labels = ids.masked_fill(ids == IMAGE_TOKEN, -100)
    return net(input_ids=ids, pixel_values=torch.randn(2, 3, 8, 8), labels=labels).loss


def dpo_policy():
    config = transformers.Qwen2Config(**DECODER, tie_word_embeddings=True, use_cache=False)
    return with_lora(transformers.Qwen2ForCausalLM(config))


def dpo_loss(net, rank, index):
    pair = torch.cat([tokens(rank), tokens(rank)])

    def margin():
        logits = net(input_ids=pair).logits[:, :-1].log_softmax(-1)
        chosen, rejected = logits.gather(-1, pair[:, 1:, None]).sum((1, 2)).chunk(2)
        return chosen - rejected

    policy = margin()
    with torch.no_grad(), net.module.disable_adapter():
        reference = margin()
    return -logsigmoid(0.1 * (policy - reference)).mean()


class SpeechAndText(nn.Module):
    """The trainer's use_reentrant=False reaches the decoder; the encoder keeps its own setting."""

    def __init__(self):
        super().__init__()
        heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
        speech = transformers.WhisperConfig(
            d_model=64, encoder_layers=2, encoder_ffn_dim=64, max_source_positions=6, **heads
        )
        self.speech = transformers.models.whisper.modeling_whisper.WhisperEncoder(speech)
        self.speech.activation_checkpointing_enable(REENTRANT)
        self.text = transformers.Phi3ForCausalLM(
            transformers.Phi3Config(**DECODER, pad_token_id=0, eos_token_id=1, use_cache=False)
        )
        self.text.activation_checkpointing_enable({"use_reentrant": False})

    def forward(self, ids, audio):
        embedded = self.text.get_input_embeddings()(ids)
        if audio is not None:
            embedded = embedded + self.speech(audio).last_hidden_state.mean(1, keepdim=True)
        return self.text(inputs_embeds=embedded, labels=ids).loss


def speech_loss(net, rank, index):
    has_audio = index == 0 or (index + rank) % 3 == 0
    return net(tokens(rank), torch.randn(2, 80, 12) if has_audio else None)


def reward_model():
    config = transformers.Qwen2Config(**DECODER, num_labels=1, pad_token_id=0, use_cache=False)
    return with_lora(transformers.Qwen2ForSequenceClassification(config), task_type="SEQ_CLS")


def reward_loss(net, rank, index):
    chosen, rejected = net(input_ids=tokens(rank)).logits, net(input_ids=tokens(rank)).logits
    return -logsigmoid(chosen - rejected).mean()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.RobertaConfig(**DECODER, use_cache=False)
        self.encoder = transformers.RobertaModel(config, add_pooling_layer=False)
        self.encoder.activation_checkpointing_enable(REENTRANT)
        self.q = nn.Linear(128, 1)
        self.v = nn.Linear(64, 1)

    def forward(self, observation, action):
        def encode(ids):
            return self.encoder(ids).last_hidden_state[:, 0]

        state = encode(observation)
        return self.q(torch.cat([state, encode(action)], dim=1)), self.v(state)


def critic_loss(net, rank, index):
    q, v = net(tokens(rank), tokens(rank))
    return mse_loss(q, torch.randn(2, 1)) + mse_loss(v, q.detach())


FIND_UNUSED = {"find_unused_parameters": True}
JOBS = {
    "qlora-vla": Job(qlora_vla, action_loss, FIND_UNUSED),
    "dpo-lora": Job(dpo_policy, dpo_loss, FIND_UNUSED),
    "speech": Job(SpeechAndText, speech_loss, FIND_UNUSED),
    "reward-lora": Job(reward_model, reward_loss),
    "q-learning": Job(Critic, critic_loss, scales_loss=True),
}


def record_traces(folder):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name, job in JOBS.items():
        net = PlannedDataParallel(job.model())
        job.loss(net, 0, 0).backward()
        path = folder / f"{name}.graph"
        net.save_trace(path)
        cap = 4096 if "lora" in name else 131072
        path.write_text(f"# run: --bucket-cap-bytes={cap}\n" + path.read_text())


if __name__ == "__main__":
    record_traces(Path(__file__).parents[1] / "golden" / "jobs")
