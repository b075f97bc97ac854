"""Reads one layer's experts from a checkpoint's tensors. It needs no model, and no transformers.

After the name of the layer's experts, a key goes on in one of these ways:

    .7.gate_proj.qweight          one expert's matrix, as most tools write it; or w1, w3 and w2
    .gate_up_projs.7.qweight      the same, from AutoRound's gpt-oss
    .gate_up_proj.weight_packed   all experts' matrices, stacked by llm-compressor
    .gate_up_proj_blocks          a stack beside the model's own parameter, as in gpt-oss, FP8 and ModelOpt
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from qops.checkpoints.dialects.compressed_tensors import CompressedTensors
from qops.checkpoints.dialects.dialect import Dialect, LayerFormat
from qops.quantize.experts.form import Form
from qops.scheme import FLOAT_DTYPES, PER_CHANNEL, PlainWeight, Scheme, expect
from qops.tensor import MarlinQTensor, from_plain, to_plain

ROLES = {
    **dict.fromkeys(("gate_up_proj", "input_linear"), "gate_up"),
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
}
_KEY = re.compile(
    rf"(?P<layer>.+?)\.(?P<part>(?:(?P<before>\d+)\.)?(?P<leaf>{'|'.join(ROLES)})(?:s\.(?P<after>\d+))?)"
    r"(?:\.(?P<tensor>\w+)|_(?P<suffix>\w+))?"
)
_OF_WEIGHT = ("scale", "scale_inv", "zero_point", "global_scale", "g_idx")  # suffixes that leave out `weight`

PROJECTIONS = ("gate_up", "down")
Read = Callable[[str], Tensor]  # by key


@dataclass
class Part:
    """The tensors of one matrix, or of a stack of them."""

    name: str
    role: str
    expert: int | None  # None for a stack
    keys: dict[str, str] = field(default_factory=dict)  # by the name that a linear layer would give each
    format: LayerFormat | None = None  # None for float


def layer_of(key: str) -> str | None:
    """The name of the experts that `key` would belong to. A dense MLP's keys look the same."""
    return match["layer"] if (match := _KEY.fullmatch(key)) else None


def linear_stand_in(dtype: torch.dtype | None = None) -> nn.Linear:
    """To a config, each matrix of an expert is a linear layer."""
    return nn.Linear(1, 1, device="meta", dtype=dtype)


class StoredExperts:
    """Making one checks the names, and reads no tensor. A `projection` is one of `PROJECTIONS`.

    `headers` has the layer's keys, each with its shape and whether it holds floats of 16 bits or more.
    `names` are the layer's in the file and in the model, by which the config may know it.
    """

    def __init__(
        self,
        dialect: Dialect | None,
        names: Sequence[str],
        headers: Mapping[str, tuple[Sequence[int], bool]],
        form: Form,
    ) -> None:
        self.dialect, self.names, self.headers, self.form = dialect, names, headers, form
        self.parts: dict[tuple[str, int | None], Part] = {}  # by role and expert
        for key in headers:
            self._file(key)
        stand_in = linear_stand_in()
        for part in self.parts.values():
            self._interpret(part, stand_in)
        self.matrices = {
            projection: [self._matrices(projection, e) for e in range(form.count)]
            for projection in PROJECTIONS
        }
        self.transposed = self._lie_transposed()

    def _shape(self, role: str) -> tuple[int, int]:
        _, n, k = self.form.shape(self.form.names[role == "down"])
        return n // 2 if role in ("gate", "up") else n, k

    def _lie_transposed(self) -> bool:
        """Whether stacks are [E, K, N]. Some architectures have files of both kinds, so the shapes decide."""
        stacks = [part for part in self.parts.values() if part.expert is None and "weight" in part.keys]
        rows = [(self.headers[part.keys["weight"]][0][1:2], self._shape(part.role)) for part in stacks]
        if any(list(found) != [n] for found, (n, _) in rows):
            return True
        return self.form.transposed and all(n == k for _, (n, k) in rows) and bool(rows)

    def _file(self, key: str) -> None:
        match = _KEY.fullmatch(key)
        assert match is not None
        index, role = match["before"] or match["after"], ROLES[match["leaf"]]
        expert, name = None if index is None else int(index), key[: match.end("part")]
        if expert is not None and expert >= self.form.count:
            raise ValueError(f"{key} is one too many: the model's config makes {self.form.count} experts")
        if not self.form.gated and role != "down":
            role = "gate_up"
        part = self.parts.setdefault((role, expert), Part(name, role, expert))
        suffix = match["suffix"]
        tensor = match["tensor"] or (f"weight_{suffix}" if suffix in _OF_WEIGHT else suffix) or "weight"
        if part.name != name or tensor in part.keys:
            raise ValueError(f"{key} is a second copy of {part.name}")
        part.keys[tensor] = key

    def _interpret(self, part: Part, stand_in: nn.Module) -> None:
        """Finds the part's format, and drops the keys that this has no use for."""
        present = part.keys.keys() - {"bias"}
        is_float = "weight" in present and self.headers[part.keys["weight"]][1]
        is_float = is_float and not (self.dialect and present & {"weight_scale", "weight_scale_inv"})
        known = ["weight", "bias"]
        if present and not is_float:
            key = part.keys[min(present)]
            if self.dialect is None:
                raise ValueError(f"{key} is quantized, but the checkpoint has no quantization_config")
            leaf = part.name.removeprefix(self.names[0])
            # llm-compressor stacks the tensors after it has written the config.
            first = f".0.{part.role.removesuffix('_up')}_proj"
            leaves = [leaf, first] if part.expert is None else [leaf]
            names = [name + each for each in leaves for name in self.names]
            if (found := self.dialect.layer(names, stand_in, present)) is None:
                raise ValueError(f"{key} is quantized, but the config leaves that layer in float")
            if missing := [f"{part.name}.{tensor}" for tensor in found.required if tensor not in present]:
                raise ValueError(f"missing {', '.join(missing)}, which the quantization config calls for")
            if found.rounding:
                self.dialect.warn_once("W8A8", "qops runs this checkpoint's stacked experts weight-only")
            part.format, known = found, [*known, *found.required, *found.optional]
        part.keys = {tensor: key for tensor, key in part.keys.items() if tensor in known}

    def _find(self, projection: str, expert: int, holds: Callable[[Part], bool]) -> list[list[Part]]:
        """Each whole set of the parts that make an expert's projection, of those that `holds` accepts."""
        ways = [("gate", "up"), ("gate_up",)] if projection == "gate_up" else [("down",)]
        sets = ([self.parts.get((role, e)) for role in roles] for e in (expert, None) for roles in ways)
        return [list(filter(None, parts)) for parts in sets if all(p and holds(p) for p in parts)]

    def _matrices(self, projection: str, expert: int) -> list[Part]:
        found = self._find(projection, expert, lambda part: bool(part.format or "weight" in part.keys))
        if len(found) > 1:
            raise ValueError(f"{found[1][0].name} is a second copy of {found[0][0].name}")
        if not found:
            raise ValueError(
                f"missing {self._lacking(projection, expert)}: the model's config makes "
                f"{self.form.count} experts"
            )
        return found[0]

    def _lacking(self, projection: str, expert: int) -> str:
        """The name that the part would have, going by the other experts'."""
        for (role, index), part in self.parts.items():
            own = self.parts.get((role, expert))
            if index is not None and role in projection and not (own and own.keys.keys() - {"bias"}):
                return self.names[0] + re.sub(
                    rf"\.{index}\b", f".{expert}", part.name.removeprefix(self.names[0])
                )
        return f"{self.names[0]}.{projection}_proj for expert {expert}"

    @property
    def is_quantized(self) -> bool:
        """Whether any matrix is."""
        return any(part.format for part in self.parts.values())

    def sources(self, projection: str) -> list[Part]:
        """The parts that hold the projection's matrices."""
        return list({part.name: part for parts in self.matrices[projection] for part in parts}.values())

    def keys(self, projection: str, bias: bool = False) -> tuple[str, ...]:
        """Those of the projection's weight, or of its bias."""
        parts = (part for part in self.parts.values() if part.role in projection)
        return tuple(key for part in parts for name, key in part.keys.items() if (name == "bias") == bias)

    def weight(
        self, projection: str, read: Read, dtype: torch.dtype, experts: Sequence[int] | None = None
    ) -> MarlinQTensor:
        """[E, N, K] with the gate first, of all experts or of some, on the device that `read` gives."""
        if part := next((part for part in self.sources(projection) if part.format is None), None):
            raise ValueError(f"{part.name} is in float, so the layer's experts make no quantized stack")
        experts = range(self.form.count) if experts is None else experts
        weights: list[Tensor] = []
        for expert, plains in self._each(projection, read, dtype, experts):
            own: list[Tensor] = [from_plain(self._weight_only(plain), dtype) for plain in plains]
            if len(parts := self.matrices[projection][expert]) > 1:
                own = self._of_one_type(own, parts)
            weights.append(own[0] if len(own) == 1 else torch.cat(own, dim=-2))
        named = [self.matrices[projection][expert][0] for expert in experts]
        return torch.stack(self._of_one_type(weights, named))  # type: ignore[return-value]

    def dense(
        self, projection: str, read: Read, dtype: torch.dtype, experts: Iterable[int] | None = None
    ) -> Iterator[Tensor]:
        """Each expert's [N, K] in float, with the gate first."""
        for _, matrices in self._each(projection, read, dtype, experts):
            yield torch.cat([m.to(dtype) if isinstance(m, Tensor) else m.dequantize(dtype) for m in matrices])

    def bias(self, projection: str, read: Read) -> Tensor | None:
        """[E, N] with the gate first, or None for a model without."""
        if not self.form.has_bias:
            # AutoGPTQ gives a bias of zeros to layers that have none.
            if key := next((key for key in self.keys(projection, bias=True) if read(key).any()), None):
                raise ValueError(f"{key} is not zero, but the model's experts have no bias")
            return None
        read, rows = functools.cache(read), []
        for expert in range(self.form.count):
            if not (found := self._find(projection, expert, lambda part: "bias" in part.keys)):
                raise ValueError(f"missing {self.names[0]}.{projection}_proj_bias for expert {expert}")
            for part in found[0]:
                key, n = part.keys["bias"], self._shape(part.role)[0]
                shape = (self.form.count, n) if part.expert is None else (n,)
                expect(key, read(key), shape, FLOAT_DTYPES)
                row = read(key)[expert] if part.expert is None else read(key)
                rows += [row[0::2], row[1::2]] if self._is_interleaved(part) else [row]
        return torch.cat(rows).view(self.form.count, -1)

    def _is_interleaved(self, part: Part) -> bool:
        return self.form.interleaved and self.form.gated and part.role == "gate_up"

    def _each(
        self, projection: str, read: Read, dtype: torch.dtype, experts: Iterable[int] | None
    ) -> Iterator[tuple[int, list]]:
        """Each expert's one or two matrices: a `PlainWeight`, or a tensor if it is in float."""
        read_stack = functools.cache(read)
        for expert in range(self.form.count) if experts is None else experts:
            matrices = []
            for part in self.matrices[projection][expert]:
                try:
                    keys = {name: key for name, key in part.keys.items() if name != "bias"}
                    if part.expert is None:
                        tensors = self._sliced({name: read_stack(key) for name, key in keys.items()}, expert)
                    else:
                        tensors = {name: read(key) for name, key in keys.items()}
                    matrices += self._decoded(part, tensors, dtype)
                except (TypeError, ValueError) as error:
                    which = f", expert {expert}" if part.expert is None else ""
                    raise ValueError(f"{part.name}{which}: {error}") from None
            yield expert, matrices

    def _sliced(self, stacks: dict[str, Tensor], expert: int) -> dict[str, Tensor]:
        """One expert's tensors, as a linear layer would have them."""
        stacks.pop("weight_shape", None)  # writers stack it in several ways, and the codes show it too
        tensors = {}
        for name, t in stacks.items():
            if t.numel() > 1 and len(t) != self.form.count:
                raise ValueError(f"{name} has {len(t)} experts, and the model's config {self.form.count}")
            t = t[expert] if t.numel() > 1 else t.flatten()
            # llm-compressor leaves its tables as a linear layer has them, whichever way the weight lies.
            follows = name == "weight" or not isinstance(self.dialect, CompressedTensors)
            tensors[name] = t.t() if self.transposed and follows and t.ndim == 2 else t
        return tensors

    def _decoded(self, part: Part, tensors: dict[str, Tensor], dtype: torch.dtype) -> list:
        (n, k), interleaved = self._shape(part.role), self._is_interleaved(part)
        if part.format is None:
            expect("weight", w := tensors["weight"], (n, k), (*FLOAT_DTYPES, torch.float64))
            return [w[0::2], w[1::2]] if interleaved else [w]
        if part.expert is None and "weight" in tensors and (w := tensors["weight"]).dtype in FLOAT_DTYPES:
            # llm-compressor stacks FP8 codes in the model's dtype. The reader refuses any other floats.
            codes = w.to(torch.float8_e4m3fn)
            tensors["weight"] = codes if codes.to(w.dtype).equal(w) else w
        is_fused = part.role == "gate_up" and self.form.gated
        if is_fused and part.expert is None and isinstance(self.dialect, CompressedTensors):
            # llm-compressor joins all of the gate's tensors to up's, even a global scale.
            if interleaved and part.keys.get("weight") == part.name:
                tensors["weight"] = torch.cat([tensors["weight"][0::2], tensors["weight"][1::2]])
            if _are_halves(tensors, n, k):
                return [part.format.decode(_half(tensors, i, k), n // 2, k, dtype) for i in (0, 1)]
            interleaved = False
        plain = part.format.decode(tensors, n, k, dtype)
        return [plain.channels(slice(i, None, 2)) for i in (0, 1)] if interleaved else [plain]

    def _weight_only(self, plain: PlainWeight) -> PlainWeight:
        if not (self.dialect and (activations := plain.scheme.activations)):
            return plain
        self.dialect.warn_once(
            "experts' activations",
            f"this checkpoint asks for {activations} activations in experts such as {self.names[0]}; "
            "qops runs experts weight-only",
        )
        if plain.scheme.weight_type == "qqq":  # whose groups stand for int8 values, with a scale a channel
            assert plain.channel_scales is not None
            values = replace(plain, channel_scales=torch.ones_like(plain.channel_scales)).dequantize()
            scheme = Scheme("int8", PER_CHANNEL)
            return PlainWeight(scheme, (values + scheme.type.midpoint).byte(), plain.channel_scales[:, None])
        return replace(plain, scheme=replace(plain.scheme, activations=None))

    def _of_one_type(self, weights: list, parts: Sequence[Part]) -> list:
        """`weights`, ready to be joined. `parts` name them."""
        kinds = {w.scheme.weight_type: part.name for w, part in zip(weights, parts, strict=True)}
        if len(kinds) == 1:
            return weights
        which = " and ".join(f"{name} is {kind}" for kind, name in sorted(kinds.items()))
        if not self.dialect or kinds.keys() != {"int4", "int8"}:
            raise ValueError(f"{which}, but a stack of experts has one type")
        self.dialect.warn_once(
            "experts' bits",
            f"{which}, so that stack is widened to 8 bits: it keeps its values, and is larger",
        )
        return [w if w.scheme.type.bits == 8 else from_plain(_widened(to_plain(w)), w.dtype) for w in weights]


def _widened(plain: PlainWeight) -> PlainWeight:
    scheme = replace(plain.scheme, weight_type="int8")
    shift = scheme.type.midpoint - plain.scheme.type.midpoint
    zeros = None if plain.zeros is None else plain.zeros + shift
    return replace(plain, scheme=scheme, codes=plain.codes + shift, zeros=zeros)


def _are_halves(tensors: Mapping[str, Tensor], n: int, k: int) -> bool:
    """Whether a fused matrix has some tensor twice, or blocks of scales that start again at up."""
    scales = tensors["weight_scale"]
    doubled = any(t.numel() == 2 for t in tensors.values()) or len(tensors.get("weight_g_idx", ())) == 2 * k
    return doubled or (scales.numel() > 1 and len(scales) < n and len(scales) % 2 == 0)


def _half(tensors: Mapping[str, Tensor], index: int, k: int) -> dict[str, Tensor]:
    shared = {name for name, t in tensors.items() if t.numel() == 1 or (name, len(t)) == ("weight_g_idx", k)}
    return {name: t if name in shared else t.chunk(2)[index] for name, t in tensors.items()}
