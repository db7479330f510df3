"""A pytest plugin that checks the jaxtyping shapes and dtypes of the source, and leaves other types to mypy.

A full type checker would also refuse the bad arguments whose messages the tests are about, and slow every call.
"""

import ast
import contextlib
import functools
import inspect
import sys
import typing
from annotationlib import Format, get_annotations
from importlib.machinery import PathFinder, SourceFileLoader

import jaxtyping

_in_one_context = jaxtyping.jaxtyped(typechecker=None)
_is_on = True


def checked(target):
    """A function or a class that checks its arguments and its result, if their annotations have shapes."""
    if inspect.isclass(target):
        if "__init__" in vars(target) and "__dataclass_fields__" in vars(target):
            target.__init__ = checked(target.__init__)
        return target
    annotations = get_annotations(target, format=Format.FORWARDREF)
    annotations = {name: each for name, each in annotations.items() if _has_shape(each)}
    if not annotations:
        return target
    signature = inspect.signature(target, annotation_format=Format.FORWARDREF)

    @_in_one_context
    def call_checked(args, kwargs):
        given = signature.bind(*args, **kwargs).arguments
        for name in annotations.keys() & given.keys():
            _check(given[name], annotations[name], f"{target.__qualname__}({name})")
        result = target(*args, **kwargs)
        _check(result, annotations.get("return"), f"The result of {target.__qualname__}")
        return result

    @functools.wraps(target)
    def call(*args, **kwargs):
        return call_checked(args, kwargs) if _is_on else target(*args, **kwargs)

    return call


@contextlib.contextmanager
def unchecked():
    """For code that is compiled, or timed."""
    global _is_on
    _is_on = False
    try:
        yield
    finally:
        _is_on = True


def _is_array(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def _has_shape(annotation):
    return _is_array(annotation) or any(map(_has_shape, typing.get_args(annotation)))


def _check(value, annotation, what):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if _is_array(annotation):
        if isinstance(value, annotation.array_type) and not isinstance(value, annotation):
            raise TypeError(f"{what} is {value.dtype} {list(value.shape)}, not {annotation.__name__}")
    elif origin is typing.Union:
        for part in parts:
            _check(value, part, what)
    elif origin is tuple and isinstance(value, tuple) and ... not in parts:
        for item, part in zip(value, parts, strict=True):
            _check(item, part, what)


class _CheckingLoader(SourceFileLoader):
    """Puts `@checked` on each function and class of a module. jaxtyping's own import hook fails on Python 3.15."""

    def get_code(self, fullname):
        tree = ast.parse(self.get_source(fullname))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.parse("__import__('shapes').checked", mode="eval").body
                for part in ast.walk(decorator):
                    ast.copy_location(part, node)
                # A function is checked inside its other decorators, and a class once `dataclass` has made its
                # `__init__`.
                node.decorator_list.insert(0 if isinstance(node, ast.ClassDef) else len(node.decorator_list), decorator)
        return compile(tree, self.path, "exec")


class _Finder:
    @staticmethod
    def find_spec(fullname, path=None, target=None):
        if fullname.partition(".")[0] not in ("anchor_hooks", "anchor_adapters"):
            return None
        if spec := PathFinder.find_spec(fullname, path, target):
            spec.loader = _CheckingLoader(fullname, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
