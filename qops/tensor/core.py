"""`MarlinQTensor`: a packed weight that stands where a dense one stood.

Products are caught in `__torch_function__`, above autograd and autocast, which is the cheapest place. All
else arrives in `__torch_dispatch__`, where an op has an exact handler or raises. Nothing falls back to a
dense copy, since a write to that copy would be lost.
"""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from qops import ops
from qops.formats import awq, gptq, marlin, qqq
from qops.layout import LAYOUT_VERSION, STACK_VERSION, PackedWeight, pack, unpack
from qops.limits import check_experts
from qops.ops.derivatives import is_transformed
from qops.scheme import FLOAT_DTYPES, PlainWeight, Scheme
from qops.tensor.errors import unsupported
from qops.tensor.products import operand_of, product

HANDLERS: dict[Any, Callable] = {}  # by ATen op; `handlers` fills it
EXPERTS = -3  # the axis of a stack, as `axis` counts
ON_NEW_WEIGHT: list[Callable[[], object]] = []
_PARTS = PackedWeight._fields[:-1]  # the fields that hold tensors
_linear_directly = torch.ops._qops.linear.default._op


def _is_observed() -> bool:
    """Whether autograd, autocast, a transform or a tracer may want a say in a call."""
    return (
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or is_transformed()
    )


@runtime_checkable
class Quantizer(Protocol):
    """What `marlin_int4()` and the other configs are to this layer."""

    def quantize(self, w: Tensor) -> PlainWeight: ...


class MarlinQTensor(Tensor):
    """A quantized weight, with the logical shape [N, K] and the dtype of the model that holds it.

    Make one with `from_float` or another `from_` method. Its transpose, [K, N], shares its memory.
    A stack of experts, for `qops.experts`, is [E, N, K], and `torch.stack` makes one too.
    """

    packed: PackedWeight  # never transposed
    scheme: Scheme
    transposed: bool
    is_slice: bool  # a copy that PyTorch takes for a view, so that a write to it must be refused
    is_expert: bool  # a view of one matrix in a stack
    is_blank: bool  # fresh from `empty_like`, so that a scatter may give it other parts

    @staticmethod
    def __new__(
        cls: type[MarlinQTensor],
        packed: Any,
        scheme: Scheme | None = None,
        transposed: bool = False,
        is_slice: bool = False,
        *,
        requires_grad: bool = False,
    ) -> MarlinQTensor:
        if scheme is None:  # accelerate moves a parameter with `type(old)(moved, requires_grad=...)`
            if not isinstance(packed, MarlinQTensor):
                raise TypeError("a quantized weight cannot take a dense value; assign a new nn.Parameter")
            return nn.Parameter(packed, requires_grad)  # type: ignore[return-value]
        *experts, n, k, _ = packed.extent.shape
        shape = (*experts, k, n) if transposed else (*experts, n, k)
        return Tensor._make_wrapper_subclass(
            cls, shape, dtype=packed.extent.dtype, device=packed.codes.device
        )

    def __init__(
        self,
        packed: Any,
        scheme: Scheme | None = None,
        transposed: bool = False,
        is_slice: bool = False,
        *,
        requires_grad: bool = False,
    ) -> None:
        if scheme is None:
            return
        self.packed, self.scheme, self.transposed, self.is_slice = packed, scheme, transposed, is_slice
        self.is_blank = self.is_expert = False
        # Tracers find the inner tensors by attribute name.
        self.__dict__.update(packed._asdict())
        # Compiled code is guarded on the context alone, so it too must say which parts exist.
        names = tuple(parts_of(self))
        self._flat = (
            list(names),
            (scheme.weight_type, scheme.group_size, scheme.activations, scheme.scaling, transposed, names),
        )
        self.__dict__.pop("_signature", None)
        is_real = type(packed.codes) is Tensor  # and no tracer's stand-in
        is_direct = is_real and packed.codes.is_cuda and not transposed and not scheme.activations
        self._direct_dtype = packed.extent.dtype if is_direct else None
        for callback in ON_NEW_WEIGHT:
            callback()

    @classmethod
    def from_float(cls, w: Tensor, config: Quantizer) -> MarlinQTensor:
        """Quantizes a float [N, K] or [E, N, K] weight on its own device, as with `marlin_int4()`."""
        if not isinstance(config, Quantizer):
            raise TypeError(f"expected a config such as marlin_int4(), got {config!r}")
        if isinstance(w, MarlinQTensor):
            raise TypeError("the weight is already quantized; call dequantize() to quantize it anew")
        if isinstance(w, Tensor) and w.ndim == 3 and w.numel():
            return _quantize_experts(w, config)
        return from_plain(config.quantize(w), w.dtype)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor | None,
        scales: Tensor,
        g_idx: Tensor | None = None,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        v2: bool = False,
        dtype: torch.dtype | None = None,
    ) -> MarlinQTensor:
        """Imports a GPTQ layer exactly. The shapes give `bits` and `group_size`, and the scales give `dtype`.

        `v2` says that the zero points are stored as they are, and not less 1.
        """
        bits = _bits_of(qzeros, scales) if bits is None else bits
        plain = gptq.read_gptq(qweight, qzeros, scales, g_idx, bits=bits, group_size=group_size, v2=v2)
        return from_plain(plain, dtype or scales.dtype)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor | None,
        scales: Tensor,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> MarlinQTensor:
        """Imports a layer in AWQ's GEMM format exactly, with the defaults of `from_gptq`."""
        bits = _bits_of(qweight, scales) if bits is None else bits
        plain = awq.read_awq(qweight, qzeros, scales, bits=bits, group_size=group_size)
        return from_plain(plain, dtype or scales.dtype)

    @classmethod
    def from_marlin(cls, B: Tensor, s: Tensor, *, dtype: torch.dtype | None = None) -> MarlinQTensor:
        """Imports the two buffers of an original Marlin layer exactly."""
        return from_plain(marlin.read_marlin(B, s), dtype or s.dtype)

    @classmethod
    def from_qqq(
        cls, B: Tensor, s_channel: Tensor, s_group: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> MarlinQTensor:
        """Imports a QQQ layer exactly, as float16 by default. Per channel, `s_group` is None or empty."""
        plain = qqq.read_qqq(B, s_channel, s_group)
        qqq.check_scales(plain)
        return from_plain(plain, dtype or torch.float16)

    def dequantize(self) -> Tensor:
        """The dense weight, with this tensor's shape and dtype."""
        w = ops.dequantize(operand_of(self))
        return w.mT if self.transposed else w

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that the weight takes, scales and padding included."""
        return sum(t.nbytes for t in parts_of(self).values())

    def element_size(self) -> float:  # type: ignore[override]
        """The mean bytes a weight, so that `numel() * element_size()` is the memory, as tools assume."""
        return self.nbytes / max(self.numel(), 1)

    def data_ptr(self) -> int:
        """Tools find tied weights by it. It is negative, lest a kernel take the codes for dense values."""
        return -self.packed.codes.data_ptr()

    def share_memory_(self) -> MarlinQTensor:
        for t in parts_of(self).values():
            t.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.packed.codes.is_shared()

    def storage(self) -> NoReturn:
        """safetensors asks for this, and would otherwise fail on a null pointer."""
        raise TypeError(
            "a quantized weight has no single storage, so safetensors cannot hold it. Save a model with "
            "save_pretrained after qops.quantize_, and a PEFT adapter with save_embedding_layers=False"
        )

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and isinstance(self, nn.Parameter):
            warnings.warn(
                "a quantized weight gets no gradient: leave a layer in float to train it", stacklevel=2
            )
        return super().requires_grad_(mode)

    # Tensor's own operators would swallow the message of a TypeError.
    def __matmul__(self, other: Any) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return matmul(other, self)

    def __repr__(self) -> str:  # type: ignore[override]
        activations = f"activations={self.scheme.activations}, " if self.scheme.activations else ""
        activations += f"scaling={self.scheme.scaling}, " * (self.scheme.scaling != "token")
        return (
            f"MarlinQTensor({self.scheme.weight_type}, group_size={self.scheme.group_size}, {activations}"
            f"shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        )

    def __deepcopy__(self, memo: dict) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> tuple:
        state = {
            "parts": parts_of(self),
            "weight_type": self.scheme.weight_type,
            "group_size": self.scheme.group_size,
            "activations": self.scheme.activations,
            "transposed": self.transposed,
            "parameter": isinstance(self, nn.Parameter),
        }
        if self.scheme.scaling != "token":
            state["scaling"] = self.scheme.scaling
        if self.ndim == 3:
            return _unpickle, (STACK_VERSION, state | {"stacked": True})
        return _unpickle, (LAYOUT_VERSION, state)

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return self._flat  # made once, as the guards of compiled code ask twice at every call

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: tuple, size: Any, stride: Any
    ) -> MarlinQTensor:
        *scheme, transposed, _ = context
        return assemble(parts, Scheme(*scheme), transposed)

    def _stable_hash_for_caching(self) -> str:
        """This tensor's share of the key under which compiled code is kept on disk."""
        return repr((LAYOUT_VERSION, self.requires_grad, self._describe()))

    @functools.cached_property
    def _signature(self) -> str:
        """All that compiled code assumes of a weight. Like ones share the string, and so compare at once."""
        return sys.intern(self._describe())

    def _describe(self) -> str:
        parts = [(t.dtype, t.device, t.shape, t.stride(), t.is_inference()) for t in parts_of(self).values()]
        return repr((self._flat, parts))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and not kwargs:
            # Eager decoding is bound by the host, so its usual call goes straight to the CUDA library.
            x, w, bias = args
            if type(x) is Tensor and type(w) is cls and x.dtype is w._direct_dtype and not _is_observed():
                try:
                    return _linear_directly(x, *w.packed, bias, None)
                except (RuntimeError, ValueError):
                    pass  # the long way serves more, and explains the rest
        kwargs = kwargs or {}
        if func is F.linear and "out" not in kwargs:
            return linear(*args, **kwargs)
        if not kwargs:
            if func is torch.addmm:
                return addmm(*args)
            if func is torch.matmul or func is Tensor.matmul or func is Tensor.__matmul__:
                return matmul(*args)
            if func is torch._has_compatible_shallow_copy_type:
                if not isinstance(args[0], MarlinQTensor):
                    return False
                _prepare_for_swap(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if handler := HANDLERS.get(func):
            return handler(*args, **kwargs)
        # Composite ops arrive whole under inference mode.
        result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise unsupported(str(func))
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # Tensor's own setter would change the shape, dtype and device, and leave the old weights inside.
        if not isinstance(value, MarlinQTensor):
            raise TypeError("the data of a quantized weight cannot become dense; assign a new nn.Parameter")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        MarlinQTensor.__init__(self, value.packed, value.scheme, value.transposed)


def from_plain(plain: PlainWeight, dtype: torch.dtype) -> MarlinQTensor:
    """Packs a weight for a model of `dtype`."""
    check_dtype(dtype)
    return MarlinQTensor(pack(plain, dtype), plain.scheme)


def _quantize_experts(w: Tensor, config: Quantizer) -> Any:
    """One expert at a time, so that the temporaries stay small."""
    check_experts(len(w))
    experts: list[Tensor] = []
    for index, matrix in enumerate(w[:1] if w.is_meta else w):
        try:
            plain = config.quantize(matrix)
        except ValueError as error:
            raise ValueError(f"expert {index}: {error}") from None
        check_weight_only(plain.scheme)
        experts.append(from_plain(plain, w.dtype))
    return torch.stack(experts * len(w) if w.is_meta else experts)


def check_weight_only(scheme: Scheme) -> None:
    if scheme.activations:
        raise ValueError(
            f"experts take float activations, and this weight takes {scheme.activations} ones: "
            "use a weight-only config, such as marlin_int4()"
        )


def to_plain(w: MarlinQTensor) -> PlainWeight:
    """The exact inverse of `from_plain`. It is [N, K] even if `w` is transposed, and may share its memory."""
    if w.ndim != 2:
        raise ValueError(f"only a matrix has a plain form: take one expert of the {list(w.shape)} weight")
    return unpack(w.packed, w.scheme)


def _bits_of(words: Tensor | None, scales: Tensor) -> int:
    """The width of the fields in `words`, a row of which has one for each channel. Without them, 4."""
    return 8 if words is not None and words.shape[-1] * words.element_size() == scales.shape[-1] > 4 else 4


def axis(ndim: int, dim: int) -> int:
    """`dim` counted from the end, where a matrix and a stack agree."""
    if not -ndim <= dim < ndim:
        raise IndexError(f"a quantized weight has {ndim} dimensions, got dimension {dim}")
    return dim % ndim - ndim


def parts_of(w: MarlinQTensor) -> dict[str, Tensor]:
    return {name: t for name in _PARTS if (t := getattr(w, name)) is not None}


def assemble(parts: dict[str, Any], scheme: Scheme, transposed: bool) -> MarlinQTensor:
    packed = PackedWeight._make([*map(parts.get, _PARTS), scheme.weight_type])
    return MarlinQTensor(packed, scheme, transposed)


def _prepare_for_swap(w: Tensor) -> None:
    """`Module.to` asks about shallow copies just before it swaps contents, which a weak reference bars.

    `torch.export` leaves some behind, as keys to what it knew of the old contents. Those entries go now, as
    they would if the tensor had died.
    """
    for reference in weakref.getweakrefs(w):
        if isinstance(reference, WeakIdRef) and reference.__callback__ is not None:
            reference.__callback__(reference)


def _unpickle(version: int, state: dict[str, Any]) -> Tensor:
    """Saved files name this function, so it can neither move nor change its arguments."""
    stacked = state.get("stacked", False)
    if version != (known := STACK_VERSION if stacked else LAYOUT_VERSION):
        raise ValueError(f"a weight was saved in format {version}, and this qops reads {known}: upgrade qops")
    activations = state.get("activations"), state.get("scaling", "token")
    scheme = Scheme(state["weight_type"], state["group_size"], *activations)
    w = assemble(state["parts"], scheme, state["transposed"])
    w.packed.check(stacked)
    return nn.Parameter(w, requires_grad=False) if state["parameter"] else w


torch.serialization.add_safe_globals([_unpickle])


def check_dtype(dtype: torch.dtype, hint: str = "") -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"a quantized weight's dtype must be float16, bfloat16 or float32, got {dtype}{hint}")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, MarlinQTensor) or not isinstance(weight, MarlinQTensor):
        raise unsupported("being the input or the bias of a linear layer")
    return product(input, weight, not weight.transposed, bias)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(a, MarlinQTensor) == isinstance(b, MarlinQTensor):
        raise unsupported("a product unless exactly one factor is quantized")
    if isinstance(b, MarlinQTensor):
        return product(a, b, b.transposed, bias)
    y = linear(b, a) if b.ndim == 1 else linear(b.mT, a).mT.contiguous()
    return y if bias is None else y.add_(bias)


def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if alpha == 1 and beta == 1:
        return matmul(a, b, bias)
    y = matmul(a, b) * alpha
    return y if beta == 0 else y.add_(bias, alpha=beta)
