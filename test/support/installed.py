"""Hold a stand-in to the signature of the function that it stands in for, read from the installed source.

The source is parsed and not imported, since DeepEP and DeepGEMM do not import without a GPU.
"""

import ast
import functools
import inspect
from importlib.machinery import PathFinder
from pathlib import Path

_P = inspect.Parameter


def launch(stand_in, **arguments):
    """Every stand-in is called through this. The pretended GPU replaces it, to run each as a kernel of its own."""
    return stand_in(**arguments)


@functools.cache
def _parsed(file):
    package, _, rest = file.partition("/")
    return ast.parse((Path(PathFinder.find_spec(package).origin).parent / rest).read_text())


@functools.cache
def installed_signature(file, name):
    """file: from its package's folder on, as `deep_ep/buffers/legacy.py`. name: a function's, or `Class.method`."""
    node = _parsed(file)
    for part in name.split("."):
        kinds = (ast.FunctionDef, ast.ClassDef)
        node = next((n for n in ast.walk(node) if isinstance(n, kinds) and n.name == part), None)
        if node is None:
            raise TypeError(f"The installed {file} has no {name}")
    spec = node.args
    defaults = [None] * (len(spec.args) - len(spec.defaults)) + spec.defaults
    groups = ((spec.args, defaults, _P.POSITIONAL_OR_KEYWORD), (spec.kwonlyargs, spec.kw_defaults, _P.KEYWORD_ONLY))
    return inspect.Signature(
        _P(argument.arg, kind, default=_P.empty if default is None else getattr(default, "value", None))
        for arguments, values, kind in groups
        for argument, default in zip(arguments, values, strict=True)
    )


def stands_in(file, name):
    """Every call is bound to the installed signature, and the stand-in gets the arguments that it names.

    One that it has a default for may be missing, as in another release.
    """

    def decorate(stand_in):
        signature, own = installed_signature(file, name), inspect.signature(stand_in).parameters
        wanted = [each for each in own if each in signature.parameters or own[each].default is _P.empty]
        if unknown := set(wanted) - set(signature.parameters):
            raise TypeError(f"The installed {name} has no {sorted(unknown)}")

        @functools.wraps(stand_in)
        def checked(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return launch(stand_in, **{each: bound.arguments[each] for each in wanted})

        return checked

    return decorate
