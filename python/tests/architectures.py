"""Tiny random models, each with a batch of 6 and a loss. Nothing in them draws."""

import timm
import torch
import torchvision.models as tv
import transformers
from torch import nn

ROWS, TOKENS, WORDS, CLASSES = 6, 10, 50, 5
TEXT = dict(vocab_size=WORDS, hidden_size=24, num_hidden_layers=2, num_attention_heads=3)
TEXT |= dict(intermediate_size=36, pad_token_id=1, bos_token_id=0, eos_token_id=2)
GROUPED = TEXT | dict(num_attention_heads=6, num_key_value_heads=2, head_dim=4)
SEQ2SEQ = dict(vocab_size=WORDS, d_model=24, encoder_layers=1, decoder_layers=1)
SEQ2SEQ |= dict(encoder_attention_heads=3, decoder_attention_heads=3)
SEQ2SEQ |= dict(encoder_ffn_dim=36, decoder_ffn_dim=36)
SEQ2SEQ |= dict(pad_token_id=1, bos_token_id=0, eos_token_id=2, decoder_start_token_id=2)


def words():
    ids = torch.randint(3, WORDS, (ROWS, TOKENS))
    mask = torch.arange(TOKENS) < torch.randint(4, TOKENS + 1, (ROWS, 1))
    return dict(input_ids=ids.masked_fill(~mask, 1), attention_mask=mask.long())


def next_words():
    batch = words()
    return batch | dict(labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))


def classes():
    return torch.randint(CLASSES, (ROWS,))


def labelled_words():
    return words() | dict(labels=classes())


def pixels():
    return dict(pixel_values=torch.randn(ROWS, 3, 32, 32), labels=classes())


def images():
    return dict(x=torch.randn(ROWS, 3, 32, 32), target=classes())


def speech():
    return dict(input_features=torch.randn(ROWS, 8, 20), labels=next_words()["labels"])


def pairs():
    return words() | dict(pixel_values=torch.randn(ROWS, 3, 32, 32), return_loss=True)


def hf(kind, task, batch, **settings):
    def make():
        config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES, **settings)
        for key, value in vars(config).items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return getattr(transformers, f"AutoModel{task}").from_config(config)

    return make, batch, None


def causal(kind, **settings):
    return hf(kind, "ForCausalLM", next_words, **settings)


def classifier(kind, **settings):
    return hf(kind, "ForSequenceClassification", labelled_words, **settings)


def vision(make):
    return make, images, nn.functional.cross_entropy


def from_timm(name, **settings):
    return vision(lambda: timm.create_model(name, num_classes=CLASSES, **settings))


def small_resnet():
    model = tv.ResNet(tv.resnet.BasicBlock, [1, 1, 1, 1], CLASSES)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, CLASSES)
    return model


def small_shufflenet():
    """Its last batch norms would see six values each, and blow up any rounding."""
    model = tv.ShuffleNetV2([1, 2, 1], [8, 8, 16, 16, 32], CLASSES)
    model.maxpool = model.stage4 = nn.Identity()
    return model


PATCHES = dict(image_size=32, patch_size=8, hidden_size=24, num_hidden_layers=2)
PATCHES |= dict(num_attention_heads=3, intermediate_size=36)
VIT = dict(img_size=32, patch_size=8, embed_dim=24, depth=2)

ARCHITECTURES = {
    "bert": hf("bert", "ForMaskedLM", next_words, **TEXT),
    "distilbert": classifier("distilbert", **TEXT, hidden_dim=36),
    "roberta": classifier("roberta", **TEXT),
    "albert": classifier("albert", **TEXT, embedding_size=8),
    "deberta-v2": classifier(
        "deberta-v2", **TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]
    ),
    "modernbert": classifier(
        "modernbert", **TEXT, local_attention=4, cls_token_id=0, sep_token_id=2
    ),
    "gpt2": causal("gpt2", **TEXT),
    "gpt_neox": causal("gpt_neox", **TEXT),
    "opt": causal("opt", **TEXT, ffn_dim=36, word_embed_proj_dim=24),
    "llama": causal("llama", **GROUPED, tie_word_embeddings=True),
    "mistral": causal("mistral", **GROUPED, sliding_window=4),
    "qwen3": causal("qwen3", **GROUPED),
    "gemma2": causal("gemma2", **GROUPED, sliding_window=4),
    "phi3": causal("phi3", **TEXT),
    "t5": hf(
        "t5",
        "ForSeq2SeqLM",
        next_words,
        vocab_size=WORDS,
        d_model=24,
        d_kv=8,
        d_ff=36,
        num_layers=1,
        num_heads=3,
        decoder_start_token_id=0,
    ),
    "bart": hf("bart", "ForSeq2SeqLM", next_words, **SEQ2SEQ),
    "whisper": hf(
        "whisper", "ForSpeechSeq2Seq", speech, **SEQ2SEQ, num_mel_bins=8, max_source_positions=10
    ),
    "vit": hf("vit", "ForImageClassification", pixels, **PATCHES),
    "clip": hf("clip", "", pairs, text_config=TEXT, vision_config=PATCHES, projection_dim=8),
    "resnet": vision(small_resnet),
    "mobilenet_v2": vision(
        lambda: tv.MobileNetV2(CLASSES, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2]], dropout=0.0)
    ),
    "densenet": vision(lambda: tv.DenseNet(4, (2, 2), 8, num_classes=CLASSES)),
    "shufflenet_v2": vision(small_shufflenet),
    "torchvision_vit": vision(
        lambda: tv.VisionTransformer(32, 8, 2, 3, 24, 36, num_classes=CLASSES)
    ),
    "swin": vision(
        lambda: tv.SwinTransformer(
            [4, 4], 12, [2, 1], [3, 3], [4, 4], stochastic_depth_prob=0.0, num_classes=CLASSES
        )
    ),
    "convnext": from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(6, 12, 12, 24)),
    "efficientnet": from_timm("test_efficientnet"),
    "mixer": vision(
        lambda: timm.models.MlpMixer(CLASSES, 32, patch_size=8, num_blocks=2, embed_dim=24)
    ),
    "deit": from_timm("deit_tiny_distilled_patch16_224", **VIT, num_heads=3),
    "poolformer": vision(
        lambda: timm.models.MetaFormer(depths=(1, 1), dims=(8, 16), num_classes=CLASSES)
    ),
}
