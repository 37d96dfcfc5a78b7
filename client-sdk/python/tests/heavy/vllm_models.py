"""Tiny models with random weights, and the tokens that transformers generates from them."""

import json
import random

import safetensors.torch
import tokenizers
import torch
import transformers

WORDS, IMAGE_TOKEN, IMAGE_PIXELS = 512, 511, 56
# With weights this large, every token depends on every block before it.
SHAPE = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": None,
}


def prompt(seed, length):
    return random.Random(seed).choices(range(3, IMAGE_TOKEN), k=length)


def make_tokenizer():
    words = {f"w{number}": number for number in range(IMAGE_TOKEN)} | {"<image>": IMAGE_TOKEN}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=["<image>"])


class TinyModel:
    def __init__(self, folder, seed=0, kind="llama", **shape):
        torch.manual_seed(seed)
        self.folder = folder
        self.model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SHAPE | shape)
        ).eval()
        self.model.save_pretrained(folder, max_shard_size="500KB")
        make_tokenizer().save_pretrained(folder)

    def tokens_after(self, tokens, count=8):
        given = torch.tensor([tokens])
        return self.model.generate(given, max_new_tokens=count, do_sample=False)[0, len(tokens) :].tolist()


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{name}.lora_A.weight": torch.randn(8, 128), f"{name}.lora_B.weight": torch.randn(64, 8)}
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))


def save_vision_model(folder):
    """An image takes 16 tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=IMAGE_PIXELS, patch_size=14, hidden_act="relu", **sizes)
    text = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **SHAPE)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # Published checkpoints have a level in these names that transformers now leaves out, and vLLM 0.32 needs it.
    path, level = folder / "model.safetensors", ("vision_tower.", "vision_tower.vision_model.")
    weights = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({name.replace(*level): weight for name, weight in weights.items()}, path)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": IMAGE_PIXELS}, crop_size=IMAGE_PIXELS)
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, make_tokenizer(), **options).save_pretrained(folder)
