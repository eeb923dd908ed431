"""Resolution of values, envs and classes from their text form.

A user's module is imported only if the command line names it, never because a stored file does.
"""

import ast
import importlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

# The modules that are searched for a class whose name has no "module:" prefix.
NETWORK_MODULES = (
    "rl_plugins",
    "torch.nn",
    "torch.optim",
    "stable_baselines3.common.torch_layers",
    "stable_baselines3.common.sb2_compat.rmsprop_tf_like",
    "stable_baselines3.common.buffers",
    "stable_baselines3.her",
)
WRAPPER_MODULES = ("gymnasium.wrappers", "sb3_contrib.common.wrappers", "rl_plugins.env_check.flatten_action")
# The first components that a dotted class name may have, as in "nn.ReLU".
LIBRARY_ALIASES = (
    "torch",
    "th",
    "nn",
    "optim",
    "gym",
    "gymnasium",
    "stable_baselines3",
    "sb3_contrib",
    "rl_plugins",
)
KEYWORD_VALUES = {"true": True, "false": False, "none": None}

_trusted_modules: set[str] = set()


def trust_modules(modules: Iterable[str]) -> None:
    """Import `modules`, which may be in the current directory, and allow stored files to name them."""
    for module in modules:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # It goes last, so that no local file shadows a library.
        importlib.invalidate_caches()
        importlib.import_module(module)
        _trusted_modules.add(module)


def trust_modules_of(names: Iterable[str]) -> None:
    """Trust the module of each "module:name" in `names`, which must come from the command line."""
    trust_modules(filter(None, map(_get_module_prefix, names)))


def list_trusted_modules() -> list[str]:
    return sorted(_trusted_modules)


def clear_trusted_modules() -> None:
    _trusted_modules.clear()


def require_trust(name: str) -> None:
    """Raise ValueError if resolving `name` would import a module that is not trusted."""
    if (module := _get_module_prefix(name)) and module not in _trusted_modules:
        raise ValueError(
            f"{name!r}, in a file, would import a module. If you trust it, add --import {module}"
        )


def parse_value(text: str) -> Any:
    """Parse `text` as a Python literal, or return it unchanged if it is not one.

    Within the literal, `dict(...)` is a dict and a bare name is a string.
    """
    try:
        return _evaluate_literal(ast.parse(text.strip(), mode="eval").body)
    except ValueError, SyntaxError, TypeError:
        return text


def make_env(env_id: str, arguments: dict[str, Any], wrappers: Sequence[str] = ()) -> gym.Env:
    require_trust(env_id)
    try:
        env = gym.make(env_id, **arguments)
    except TypeError as error:
        raise ValueError(f"cannot make {env_id}: {error}") from error
    return apply_wrappers(env, wrappers)


def apply_wrappers(env: gym.Env, wrappers: Sequence[str]) -> gym.Env:
    """Wrap `env` in `wrappers`, innermost first. Each is a class name or a call, such as "TimeLimit(9)"."""
    for wrapper in wrappers:
        name, parenthesis, arguments = wrapper.partition("(")
        cls = _find_class(name.strip(), WRAPPER_MODULES, (gym.Wrapper,))
        if cls.__module__ == "gymnasium.wrappers.rendering":  # A stored file could make it write anywhere.
            raise ValueError(f"{name} is not for training: record a video with `rl-plugins eval --video`")
        try:
            call = ast.parse(f"f({arguments}" if parenthesis else "f()", mode="eval").body
            if not isinstance(call, ast.Call):
                raise SyntaxError("expected CLASS or CLASS(ARGUMENTS)")
            env = cls(env, *map(_evaluate_literal, call.args), **_evaluate_keywords(call.keywords))
        except (TypeError, SyntaxError, AssertionError, AttributeError) as error:
            raise ValueError(f"cannot apply the wrapper {wrapper}: {error}") from error
    return env


def list_class_names(settings: object) -> list[str]:
    """Return the strings in the nested dict `settings` that name classes."""
    items = settings.items() if isinstance(settings, dict) else ()
    return [
        name
        for key, value in items
        for name in ([value] if _is_class_name(key, value) else list_class_names(value))
    ]


def resolve_classes(settings: Any) -> Any:
    """Return a copy of the nested dict `settings`, with each class name replaced by its class."""
    if not isinstance(settings, dict):
        return settings
    import torch  # `rl-plugins check` must not load it.
    from stable_baselines3.common.buffers import BaseBuffer

    bases = torch.nn.Module, torch.optim.Optimizer, BaseBuffer
    return {
        key: _find_class(value, NETWORK_MODULES, bases)
        if _is_class_name(key, value)
        else resolve_classes(value)
        for key, value in settings.items()
    }


def _get_module_prefix(name: str) -> str:
    """Return the module of "module:name", or "" if `name` has none or has this package's."""
    module, colon, _ = name.partition("(")[0].partition(":")
    return module if colon and module != "rl_plugins" else ""


def _is_class_name(key: object, value: object) -> bool:
    if key == "policy":
        return isinstance(value, str) and value not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
    return isinstance(value, str) and (key == "activation_fn" or str(key).endswith("_class"))


def _find_class(name: str, modules: Sequence[str], bases: tuple[type, ...]) -> type:
    """Return the subclass of `bases` called `name`, from its own module or else from one of `modules`."""
    require_trust(name)
    class_name = name.replace(":", ".").rpartition(".")[2]
    if own_module := _get_module_prefix(name):
        modules = [own_module]
    elif "." in name and name.partition(".")[0] not in LIBRARY_ALIASES:
        raise ValueError(
            f"write a class of your own as {name.rpartition('.')[0]}:{class_name}, not as {name}"
        )
    for module in map(importlib.import_module, modules):
        if isinstance(cls := getattr(module, class_name, None), type) and issubclass(cls, bases):
            return cls
    raise ValueError(
        f"there is no such class as {class_name} in {', '.join(modules)}. Write one of your own as "
        f"module:{class_name}"
    )


def _evaluate_keywords(keywords: list[ast.keyword]) -> dict:
    return {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords}


def _evaluate_literal(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords):
            return _evaluate_keywords(keywords)
        case ast.Dict(keys, values):
            return {
                key and _evaluate_literal(key): _evaluate_literal(value)
                for key, value in zip(keys, values, strict=True)
            }
        case ast.List(items) | ast.Tuple(items):
            return (list if isinstance(node, ast.List) else tuple)(map(_evaluate_literal, items))
        case ast.Name() | ast.Attribute():
            return KEYWORD_VALUES.get((text := ast.unparse(node)).lower(), text)
    return ast.literal_eval(node)
