"""The part of onnxruntime's C interface that the plugin uses. Its own objects are all `void *`."""

import ctypes
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from cffi import FFI

from mortise.compiler.errors import Fail, InvalidArgument, MortiseError
from mortise.system import host

Pointer: TypeAlias = Any
T = TypeVar("T")

STRUCT_VERSION = 23
_API_VERSION = 24
_SECONDS_TO_UNWIND = 0.2
_FAIL, _INVALID_ARGUMENT = 1, 2
"""Never ORT_EP_FAIL, on which onnxruntime's Python class quietly starts again on the CPU."""

ffi: Any = FFI()
ffi.cdef("""
    typedef void *Status;
    typedef struct { void **(*GetApi)(uint32_t); } ApiBase;
    extern Status (*mortise_create_factories)(char *, ApiBase *, void **, size_t, size_t *);

    typedef struct {
        uint32_t version;
        char *(*GetName)(void *);
        char *(*GetVendor)(void *);
        Status (*GetSupportedDevices)(void *, void **, size_t, void **, size_t, size_t *);
        Status (*CreateEp)(void *, void **, void **, size_t, void *, void *, void **);
        void (*ReleaseEp)(void *, void *);
        uint32_t (*GetVendorId)(void *);
        char *(*GetVersion)(void *);
        void *optional[3];
        Status (*CreateDataTransfer)(void *, void **);
        bool (*IsStreamAware)(void *);
        void *later[64];
    } Factory;

    typedef struct {
        uint32_t version;
        char *(*GetName)(void *);
        Status (*GetCapability)(void *, void *, void *);
        Status (*Compile)(void *, void **, void **, size_t, void **, void **);
        void (*ReleaseNodeComputeInfos)(void *, void **, size_t);
        void *later[64];
    } Ep;

    typedef struct {
        uint32_t version;
        Status (*CreateState)(void *, void *, void **);
        Status (*Compute)(void *, void *, void *);
        void (*ReleaseState)(void *, void *);
        void *later[16];
    } ComputeInfo;

    typedef struct { uint32_t version; bool drop_constant_initializers; } FusionOptions;
""")

_GET = "Status(*)(void *, void *)"
_FILL = "Status(*)(void *, void *, size_t)"
_RELEASE = "void(*)(void *)"

_FUNCTIONS = {
    "CreateStatus": (0, "Status(*)(int, char *)"),
    "GetErrorMessage": (2, "char *(*)(void *)"),
    "GetTensorMutableData": (51, _GET),
    "CastTypeInfoToTensorInfo": (55, _GET),
    "GetOnnxTypeFromTypeInfo": (56, _GET),
    "GetTensorElementType": (60, _GET),
    "GetDimensionsCount": (61, _GET),
    "GetDimensions": (62, _FILL),
    "GetSymbolicDimensions": (63, _FILL),
    "KernelContext_GetInput": (90, "Status(*)(void *, size_t, void *)"),
    "KernelContext_GetOutput": (91, "Status(*)(void *, size_t, int64_t *, size_t, void *)"),
    "ReleaseStatus": (93, _RELEASE),
    "ReleaseValue": (96, _RELEASE),
    "Logger_LogMessage": (247, "Status(*)(void *, int, char *, char *, int, char *)"),
    "ReadOpAttr": (272, "Status(*)(void *, int, void *, size_t, size_t *)"),
    "GetValueInfoName": (289, _GET),
    "GetValueInfoTypeInfo": (290, _GET),
    "GetKeyValuePairs": (298, "void(*)(void *, void *, void *, size_t *)"),
    "ReleaseKeyValuePairs": (300, _RELEASE),
    "HardwareDevice_Type": (307, "int(*)(void *)"),
    "GetEpApi": (317, "void **(*)(void)"),
    "GetTensorSizeInBytes": (318, _GET),
    "ValueInfo_GetInitializerValue": (326, _GET),
    "ValueInfo_IsConstantInitializer": (331, _GET),
    "Graph_GetNumOperatorSets": (336, _GET),
    "Graph_GetOperatorSets": (337, "Status(*)(void *, void *, void *, size_t)"),
    "Graph_GetNumNodes": (344, _GET),
    "Graph_GetNodes": (345, _FILL),
    "Graph_GetParentNode": (346, _GET),
    "Node_GetName": (349, _GET),
    "Node_GetOperatorType": (350, _GET),
    "Node_GetDomain": (351, _GET),
    "Node_GetNumInputs": (353, _GET),
    "Node_GetInputs": (354, _FILL),
    "Node_GetNumOutputs": (355, _GET),
    "Node_GetOutputs": (356, _FILL),
    "Node_GetNumImplicitInputs": (357, _GET),
    "Node_GetImplicitInputs": (358, _FILL),
    "Node_GetNumAttributes": (359, _GET),
    "Node_GetAttributes": (360, _FILL),
    "OpAttr_GetTensorAttributeAsOrtValue": (362, _GET),
    "OpAttr_GetType": (363, _GET),
    "OpAttr_GetName": (364, _GET),
    "Node_GetEpName": (368, _GET),
    "GetTensorData": (378, _GET),
    "GetSessionOptionsConfigEntries": (379, _GET),
    "TensorTypeAndShape_HasShape": (390, "bool(*)(void *)"),
    "GetTensorElementTypeAndShapeDataReference": (414, "Status(*)(void *, void *, void *, void *)"),
}
"""Each one's place in the table `OrtApi`, which only ever grows, and its type."""

_EP_FUNCTIONS = {
    "CreateEpDevice": (0, "Status(*)(void *, void *, void *, void *, void **)"),
    "EpGraphSupportInfo_AddNodesToFuse": (2, "Status(*)(void *, void **, size_t, FusionOptions *)"),
}
"""The same for `OrtEpApi`."""

api: dict[str, Callable[..., Any]] = {}


def bind(base: Pointer) -> None:
    def take(table: Pointer, functions: dict[str, tuple[int, str]]) -> None:
        api.update({name: ffi.cast(kind, table[at]) for name, (at, kind) in functions.items()})

    take(base.GetApi(_API_VERSION), _FUNCTIONS)
    take(api["GetEpApi"](), _EP_FUNCTIONS)


def check(status: Pointer) -> None:
    if status:
        message = text(api["GetErrorMessage"](status))
        api["ReleaseStatus"](status)
        raise Fail(f"onnxruntime answered: {message}")


def get(function: str, kind: str, *arguments: Any) -> Any:
    """The result that a function writes through its last parameter."""
    result = ffi.new(f"{kind} *")
    check(api[function](*arguments, result))
    return result[0]


def text(characters: Pointer) -> str:
    return str(ffi.string(characters).decode(errors="backslashreplace")) if characters else ""


def get_text(function: str, owner: Pointer) -> str:
    return text(get(function, "char *", owner))


def get_all(function: str, owner: Pointer) -> list[Pointer]:
    """For a function such as `Node_GetInputs`, beside which `Node_GetNumInputs` stands."""
    count = get(function.replace("_Get", "_GetNum"), "size_t", owner)
    items = ffi.new("void *[]", count)
    if count:
        check(api[function](owner, items, count))
    return list(items)


def forever(value: T) -> T:
    """onnxruntime may call back, and read our structures, while Python is shutting down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def callback(kind: Any, function: Callable[..., Any]) -> Pointer:
    """A C function. If that returns a status, an exception becomes one, and None is success."""
    if kind.result is not ffi.typeof("Status"):
        return forever(ffi.callback(kind, function))
    return forever(ffi.callback(kind, partial(_succeeding, function), onerror=_status_of))


def methods(struct: str, **functions: Callable[..., Any]) -> dict[str, Any]:
    """The fields for any number of structures with these functions."""
    kinds = {name: field.type for name, field in ffi.typeof(struct).fields}
    fields = {name: callback(kinds[name], function) for name, function in functions.items()}
    return {"version": STRUCT_VERSION, **fields}


def _succeeding(function: Callable[..., None], *arguments: Any) -> Pointer:
    function(*arguments)
    return ffi.NULL


def _status_of(kind: type[BaseException], error: BaseException, _: object) -> Pointer:
    message = str(error) if isinstance(error, MortiseError) else f"{kind.__name__}: {error}"
    code = _INVALID_ARGUMENT if isinstance(error, InvalidArgument) else _FAIL
    if kind is KeyboardInterrupt:  # It arrives as an ordinary error, which callers may swallow.
        again = threading.Timer(_SECONDS_TO_UNWIND, host.interrupt)
        again.daemon = True
        again.start()
    return api["CreateStatus"](code, message.encode(errors="backslashreplace"))
