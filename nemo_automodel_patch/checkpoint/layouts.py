"""Defines each layout as a table of rules, which map a tensor's released name to its name and form, and back."""

import enum
import functools
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .catalogue import PEFT_PREFIX, SPELLINGS, VIT, look_up

Tower = Literal["legacy", "remote", "transformers"]


class Form(enum.Enum):
    """How a layout stores the tensors of one pattern. `*` in a name stands for an expert's number, or q, k or v."""

    WHOLE = enum.auto()
    EXPERTS = enum.auto()  # one [out, in] tensor for each expert
    STACKED = enum.auto()  # [experts, out, in]
    TRANSPOSED = enum.auto()  # [experts, in, out]
    THIRDS = enum.auto()  # the fused rows, cut into q, k and v
    COPIES = enum.auto()  # q, k and v each have the whole: they share a LoRA's input side


class Place(NamedTuple):
    """Where a layout keeps a pattern: its name there, and its form."""

    name: str
    form: Form


class Key(NamedTuple):
    """A parsed tensor name. `part` is the expert's number, or 0 to 2 for q, k and v."""

    pattern: str
    form: Form
    part: int | None


_WILDCARDS = {
    "n": r"[0-9]+",
    "fp32": r"(?:A_log|D|dt_bias)",
    "attention": r"[qkvo]_proj\..+",
    "mamba": r"(?:A_log|D|dt_bias|(?:in_proj|conv1d|norm|out_proj)\..+)",
    "ab": r"[AB]",
    "rest": r".+",
}
_EXPERT = re.compile(r"(?<=\.experts\.)(?:0|[1-9][0-9]{0,5})(?=\.)")


@functools.cache
def _regex(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", lambda m: f"(?P<{m[1]}>{_WILDCARDS[m[1]]})", re.escape(template)))


@dataclass(frozen=True)
class Rule:
    """Maps an HF name template to the layout's own, with the same wildcards. Without a `form`, it only renames."""

    hf: str
    own: str
    form: Form | None = None


class Layout:
    """A naming scheme: `rules`, of which the first match wins, and in `aside` the tensors its model lacks."""

    def __init__(self, name: str, rules: list[Rule], aside: tuple[str, ...] = (), qkv: tuple[str, ...] = ()) -> None:
        self.name, self.rules, self.aside, self.qkv = name, rules, aside, qkv
        self._label = re.compile(rf"(?<=\.attention\.)(?:{'|'.join(qkv) or '(?!)'})(?=\.)")
        self._patterns: dict[str, tuple[str, Form] | None] = {}  # Super has 43,000 names, but 1,200 patterns

    def holds(self, pattern: str) -> bool:
        """True if this layout's model has a parameter or buffer for the pattern."""
        return not any(_regex(template).fullmatch(pattern.removeprefix(PEFT_PREFIX)) for template in self.aside)

    def place(self, pattern: str) -> Place | None:
        """Returns the pattern's name and form in this layout, or None if no rule matches."""
        prefix, bare = _split_prefix(pattern)
        for rule in self.rules:
            if found := _regex(rule.hf).fullmatch(bare):
                form = rule.form or (Form.EXPERTS if "*" in pattern else Form.WHOLE)
                return Place(prefix + rule.own.format(**found.groupdict()), form)
        return None

    def parse(self, name: str) -> Key | None:
        """Parses a name of this layout, or the HF name of a tensor that it sets aside. Returns None for any other."""
        if "*" in name:
            return None
        stem, part = name, None
        if found := _EXPERT.search(name):
            stem, part = _EXPERT.sub("*", name), int(found[0])
        elif name.removeprefix(PEFT_PREFIX).startswith(("vision", "model.vision")) and (
            found := self._label.search(name)
        ):
            stem, part = self._label.sub("*", name), self.qkv.index(found[0])
        if stem not in self._patterns:
            self._patterns[stem] = self._pattern_of(stem)
        if known := self._patterns[stem]:
            return Key(*known, part)
        key = None if self is HF else HF.parse(name)
        return key if key and not self.holds(key.pattern) else None

    def released_name(self, name: str) -> str:
        """Returns the HF name of a tensor that this layout only renames. Raises `KeyError` if it is unknown."""
        key = self.parse(name)
        if key is None:
            raise KeyError(name)
        return key.pattern.replace("*", str(key.part))

    def _pattern_of(self, stem: str) -> tuple[str, Form] | None:
        prefix, bare = _split_prefix(stem)
        if self is HF:
            bare = SPELLINGS.get(bare, bare)
        for rule in self.rules:
            if found := _regex(rule.own).fullmatch(bare):
                pattern = prefix + rule.hf.format(**found.groupdict())
                # A name counts only if the rules lead back to it. That makes every table invertible.
                if look_up(pattern) and (place := self.place(pattern)) and place.name == prefix + bare:
                    return pattern, place.form
        return None


def _split_prefix(name: str) -> tuple[str, str]:
    bare = name.removeprefix(PEFT_PREFIX)
    return name[: len(name) - len(bare)], bare


def _under(hf: str, own: str, *rules: Rule) -> list[Rule]:
    """Prefixes `rules` with `hf` and `own`, and adds a last rule that swaps only the prefix."""
    return [Rule(hf + rule.hf, own + rule.own, rule.form) for rule in (*rules, _UNCHANGED)]


def _split_tower(prefix: str, qkv: str, output: str) -> list[Rule]:
    """Returns the rules for a vision tower that stores q, k and v as three tensors."""
    return [
        *_under(
            f"{VIT}.blocks.{{n}}.",
            f"{prefix}encoder.layer.{{n}}.",
            Rule("attn.qkv.lora_A.{rest}", f"{qkv}.lora_A.{{rest}}", Form.COPIES),
            Rule("attn.qkv.{rest}", f"{qkv}.{{rest}}", Form.THIRDS),
            Rule("attn.proj.{rest}", f"{output}.{{rest}}"),
        ),
        *_under(
            f"{VIT}.patch_generator.",
            f"{prefix}embeddings.",
            Rule("embedder.{rest}", "patch_projection.{rest}"),
            Rule("video_embedder.{rest}", "video_patch_projection.{rest}"),
            Rule("pos_embed", "position_embedding"),
            Rule("cls_token.token", "cls_register_token"),
        ),
        *_under("vision_model.radio_model.", prefix),
    ]


def _projector(own: str) -> list[Rule]:
    return [Rule(f"mlp1.{index}.{{rest}}", f"{own}{module}.{{rest}}") for index, module in MLP1.items()]


MLP1 = {0: "norm", 1: "linear1", 3: "linear2"}  # the projector's modules, by their released numbers
_UNCHANGED = Rule("{rest}", "{rest}")
_ENDS = (Rule("embeddings.{rest}", "embed_tokens.{rest}"), Rule("norm_f.{rest}", "norm.{rest}"))
_REMOTE_QKV = ("query", "key", "value")
_NEVER_HELD = ("vision_model.radio_model.input_conditioner.{rest}", f"{VIT}.blocks.{{n}}.layer_scale{{rest}}")

HF = Layout("hf", [_UNCHANGED])


def _prime(name: str, layer: list[Rule], vision: list[Rule], qkv: tuple[str, ...] = ()) -> Layout:
    """Returns a variant of Prime-RL's layout. The rules of `layer` go before those that all variants have."""
    usual = [
        Rule("mixer.{mamba}", "mamba.{mamba}"),
        Rule("mixer.{attention}", "self_attn.{attention}"),
        Rule("mixer.shared_experts.{rest}", "mlp.shared_expert.{rest}"),
        Rule("mixer.{rest}", "mlp.{rest}"),
    ]
    rules = [
        *_under("language_model.backbone.layers.{n}.", "model.language_model.layers.{n}.", *layer, *usual),
        *_under("language_model.backbone.", "model.language_model.", *_ENDS),
        *_under("language_model.lm_head.", "lm_head."),
        *vision,
        *_under("vision_projector.", "model.vision_projector."),
    ]
    return Layout(name, rules, (*_NEVER_HELD, "language_model.mtp.{rest}", "sound_{rest}"), qkv)


_PRIME_VISION = [
    *_split_tower("model.vision_model.", "attention.attention.*", "attention.output.dense"),
    *_projector("model.vision_projector.mlp1."),
]
# Prime-RL's own Omni class.
PRIME = _prime(
    "prime",
    [
        Rule("mixer.gate.e_score_correction_bias", "mlp.router.selection_bias"),
        Rule("mixer.gate.{rest}", "mlp.router.gate.{rest}"),
        Rule("mixer.experts.*.up_proj.weight", "mlp.experts.up_proj", Form.STACKED),
        Rule("mixer.experts.*.down_proj.weight", "mlp.experts.down_proj", Form.STACKED),
    ],
    _PRIME_VISION,
    _REMOTE_QKV,
)
# The class that this package gives Prime-RL, on an earlier backbone. It is only read.
PRIME_OURS = _prime(
    "prime (this package's model)",
    [
        Rule("mixer.gate.weight", "mlp.router.gate"),
        Rule("mixer.gate.{rest}", "mlp.router.{rest}"),
        Rule("mixer.experts.*.up_proj.weight", "mlp.experts.w1", Form.STACKED),
        Rule("mixer.experts.*.down_proj.weight", "mlp.experts.w2", Form.STACKED),
    ],
    [*_under("vision_model.", "model.vision_model."), *_projector("model.vision_projector.")],
)
# Its own class renames a LoRA only in part as it writes it.
_PRIME_LORA = _prime(
    "prime",
    [
        Rule("mixer.{mamba}", "mamba.{mamba}"),
        Rule("mixer.shared_experts.{rest}", "mixer.shared_expert.{rest}"),
        Rule("mixer.{rest}", "mixer.{rest}"),
    ],
    _PRIME_VISION,
    _REMOTE_QKV,
)

# For LoRAs only: transformers renames a checkpoint's weights as it loads them, but PEFT does not rename an adapter's.
TRANSFORMERS = Layout(
    "transformers",
    [
        *_under(
            "language_model.backbone.",
            "language_model.model.",
            Rule("layers.{n}.mixer.experts.*.{rest}", "layers.{n}.mixer.experts.{rest}", Form.STACKED),
        ),
        *_split_tower("vision_model.", "attention.*", "attention.o_proj"),
        Rule("mlp1.0.{rest}", "multi_modal_projector.layer_norm.{rest}"),
        *(Rule(f"mlp1.{n}.{{rest}}", f"multi_modal_projector.linear_{m}.{{rest}}") for n, m in ((1, 1), (3, 2))),
        Rule("vision_projector.{rest}", "{rest}"),
        Rule("sound_projection.norm.{rest}", "embed_audio.layer_norm.{rest}"),
        Rule("sound_projection.linear{n}.{rest}", "embed_audio.linear_{n}.{rest}"),
        *_under("sound_encoder.encoder.", "audio_tower."),
        _UNCHANGED,
    ],
    aside=("language_model.mtp.{rest}",),
    qkv=("q_proj", "k_proj", "v_proj"),
)

# A tower's rules and its labels for q, k and v. AutoModel builds whichever tower the checkpoint's code names.
_TOWERS: dict[Tower, tuple[list[Rule], tuple[str, ...]]] = {
    "legacy": (_under("vision_model.", "vision_model."), ()),
    "remote": (_split_tower("vision_model.", "attention.attention.*", "attention.output.dense"), _REMOTE_QKV),
    "transformers": (_split_tower("vision_model.", "attention.*", "attention.o_proj"), ("q_proj", "k_proj", "v_proj")),
}
TOWERS = tuple(_TOWERS)


@functools.cache
def automodel(*, tower: Tower, fp32_holder: bool) -> Layout:
    """Returns a variant of AutoModel's layout. From 0.6 on, a module holds Mamba's float32 parameters."""
    layer = [
        Rule("mixer.experts.*.up_proj.weight", "mixer.experts.gate_and_up_projs", Form.TRANSPOSED),
        Rule("mixer.experts.*.down_proj.weight", "mixer.experts.down_projs", Form.TRANSPOSED),
        Rule("mixer.experts.*.up_proj.lora_{ab}.weight", "mixer.experts.lora_gate_and_up_{ab}", Form.TRANSPOSED),
        Rule("mixer.experts.*.down_proj.lora_{ab}.weight", "mixer.experts.lora_down_{ab}", Form.TRANSPOSED),
        *([Rule("mixer.{fp32}", "mixer._fp32_params.{fp32}")] if fp32_holder else []),
    ]
    tower_rules, qkv = _TOWERS[tower]
    rules = [
        *_under("language_model.backbone.layers.{n}.", "language_model.model.layers.{n}.", *layer),
        *_under("language_model.mtp.layers.{n}.", "language_model.mtp.layers.{n}.", *layer),
        *_under("language_model.backbone.", "language_model.model.", *_ENDS),
        *tower_rules,
        *_projector("vision_projector."),
        *_under("sound_encoder.encoder.", "sound_encoder."),
        _UNCHANGED,
    ]
    aside = (*_NEVER_HELD, "vision_model.radio_model.summary_idxs", "sound_encoder.encoder.feature_extractor.{rest}")
    return Layout("automodel", rules, aside, qkv)


AUTOMODELS = tuple(automodel(tower=tower, fp32_holder=holder) for tower in TOWERS for holder in (True, False))
ALL = (HF, *AUTOMODELS, PRIME, PRIME_OURS)
# AutoModel 0.7 saves a LoRA under HF names, except on a tower with q, k and v apart, which keeps its own.
_MIXED = [Layout("automodel", [*rules, _UNCHANGED], qkv=qkv) for rules, qkv in _TOWERS.values() if qkv]
OF_ADAPTERS = (*ALL, TRANSFORMERS, *_MIXED, _PRIME_LORA)
