"""Introspects a transformers architecture: its config class, and the activations of a proxy model."""

import contextlib
import copy
import dataclasses
import inspect
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import activations, masking_utils

Json = dict[str, Any]

# More than this means that some size escaped shrinking.
MAX_PARAMETERS = 30_000_000

# MetaInfer normalizes these to their current names before a recipe reads the config.
NORMALIZED_KEYS = {"partial_rotary_factor", "rope_scaling", "rope_theta", "torch_dtype"}

# Sentinel values for tracing a key through a config class. One of them matches the key's type.
SENTINELS = (0.375, 7680)

# Relative perturbation of the embedding (a few rounding errors), and the number of perturbed runs.
JITTER, JITTERED_RUNS = 1e-6, 2

saved_shapes: dict[str, Json] = {}


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """On a small model, torch's threads only contend with each other, badly so if the cores are shared."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def get_config_class(model_type: str) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} does not know `{model_type}`")
    return transformers.CONFIG_MAPPING[model_type]


def build_config(config: Json) -> Any:
    return get_config_class(config["model_type"]).from_dict(copy.deepcopy(config))


def get_declared_defaults(cls: Any) -> Json:
    """The declared default of each key. An instance would show values derived from other keys."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for field in dataclasses.fields(transformers.PreTrainedConfig):
        fields.pop(field.name, None)
    defaults = {}
    for name, field in fields.items():
        factory_default = None if field.default_factory is dataclasses.MISSING else field.default_factory()
        defaults[name] = factory_default if field.default is dataclasses.MISSING else field.default
    return defaults


def get_config_values(config: Any) -> Json:
    """A config with derived values filled in, under the names that its class declares."""
    values: Json = config.to_dict()
    for key in get_declared_defaults(type(config)):
        value = getattr(config, key, None) if key in config.attribute_map or key in config.sub_configs else None
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = {entry: values[key].get(entry) for entry in get_declared_defaults(type(value))}
        elif value is not None:
            values[key] = value
    return values


def find_sentinel_paths(sentinel: float, values: Json) -> list[str]:
    """The dotted paths in `values` that hold `sentinel`."""
    paths = [key for key, value in values.items() if value == sentinel]
    tables = {key: value for key, value in values.items() if isinstance(value, dict)}
    return paths + [f"{key}.{path}" for key, table in tables.items() for path in find_sentinel_paths(sentinel, table)]


def find_destination_paths(cls: Any, defaults: Json, legacy_key: str, base_config: Json) -> list[str]:
    """The paths that receive the value of `legacy_key` when it is added to `base_config`."""
    for sentinel in SENTINELS:
        is_scaling = legacy_key == "rope_scaling"
        value = {"rope_type": "linear", "factor": sentinel} if is_scaling else sentinel
        try:
            values = get_config_values(cls.from_dict(copy.deepcopy(base_config) | {legacy_key: value}))
        except Exception:
            continue
        if paths := find_sentinel_paths(sentinel, {key: values.get(key) for key in defaults}):
            # A key whose default is null may just have been derived from the actual destination.
            paths = [path for path in paths if defaults.get(path, True) is not None] or paths
            return [path.removesuffix(".factor") if is_scaling else path for path in paths]
    return []


def find_spellings(cls: Any, defaults: Json, legacy_keys: set[str]) -> dict[str, list[str]]:
    """For each key with non-default aliases, its source keys in order of precedence."""
    default_sources = {f"rope_parameters.{key}": [f"rope_parameters.{key}", key] for key in NORMALIZED_KEYS}
    default_sources["rope_parameters"] = ["rope_scaling", "rope_parameters"]
    rotary = defaults.get("rope_parameters") or {}
    nested = [f"rope_parameters.{name}" for name, table in rotary.items() if isinstance(table, dict)]
    entries = ("rope_theta", "partial_rotary_factor")
    paths = [f"{table}.{entry}" for table in nested or ["rope_parameters"] for entry in entries if rotary]
    sources = {path: [path] for path in [*nested, *paths, *sorted(NORMALIZED_KEYS & set(defaults))]}
    for alias, name in cls.attribute_map.items():
        if (alias in defaults) != (name in defaults):
            declared, other = (alias, name) if alias in defaults else (name, alias)
            sources.setdefault(declared, [declared]).insert(0, other)
    for legacy_key in sorted((legacy_keys | NORMALIZED_KEYS) - set(defaults) - set(cls.attribute_map)):
        for path in find_destination_paths(cls, defaults, legacy_key, {}):
            key = path.partition(".")[0]
            known = sources.setdefault(path, [path])
            takes_precedence = path in find_destination_paths(cls, defaults, legacy_key, {key: defaults[key]})
            known.insert(0 if takes_precedence else len(known), legacy_key)
    return {path: known for path, known in sources.items() if sorted(known) != sorted(default_sources.get(path, []))}


def convert_to_wildcards(expressions: Any) -> list[str]:
    """Converts simple regular expressions for tensor names to recipe wildcards, dropping the rest."""
    patterns = [
        re.sub(r"\.\*|\\d\+", "*", f"*{expression}*").replace("\\.", ".") for expression in sorted(expressions or [])
    ]
    patterns = [re.sub(r"\*+", "*", pattern.removeprefix("*^").removesuffix("$*")) for pattern in patterns]
    return [pattern for pattern in patterns if re.fullmatch(r"[\w.*]+", pattern)]


def config_class(config: Json) -> Json:
    """The config class of a model, and the other keys that its code reads."""
    cls = get_config_class(config["model_type"])
    if "text_config" in cls.sub_configs:
        # Only the text model of a wrapper is served, so the proxy models are of that alone.
        text_type = config.get("text_model_type") or cls().get_text_config().model_type
        config, cls = config | {"model_type": text_type}, get_config_class(text_type)
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[cls]
    class_source = inspect.getsource(cls)
    model_source = inspect.getsource(inspect.getmodule(model) or model) + inspect.getsource(masking_utils)

    standard = get_config_values(cls())
    defaults = get_declared_defaults(cls)
    # A table is declared as None, and each entry that a config lacks is filled in later.
    defaults |= {key: standard[key] for key in defaults if isinstance(standard.get(key), dict)}
    shared = NORMALIZED_KEYS | set(transformers.PreTrainedConfig().to_dict())
    popped_keys = dict(re.findall(r"kwargs\.(?:pop|get)\(\s*\"(\w+)\"(?:,\s*(\d+)\))?", class_source))
    spellings = find_spellings(cls, defaults, set(popped_keys) - shared)
    legacy_aliases = {source for sources in spellings.values() for source in sources if "." not in source} - set(
        defaults
    )
    # A key popped with its own default, such as a pattern's period, counts as declared.
    defaults = {
        key: int(count) for key, count in popped_keys.items() if count and key not in legacy_aliases | shared
    } | defaults
    old_spellings = {*popped_keys, *cls.attribute_map, *legacy_aliases}
    read = set(re.findall(r"(?:get|has)attr\(\s*(?:self\.)?config,\s*\"([a-z]\w*)\"", model_source))
    read |= set(re.findall(r"\"(\w+)\" in kwargs", class_source))
    read |= {key for key in config if re.search(rf"(config\.|self\.|\"){re.escape(key)}\b", class_source)}
    read |= {key for key in config if re.search(rf"config\.{re.escape(key)}\b", model_source)}

    built = build_config(config)
    resolved = get_config_values(built)
    layers = getattr(built, "num_hidden_layers", None)
    canonical = {key: value for key, value in config.items() if key not in legacy_aliases}
    for key in defaults:
        value = resolved.get(key)
        if key in spellings or isinstance(value, dict) or (isinstance(value, list) and len(value) == layers):
            canonical[key] = value
    aliases = {alias: name for alias, name in cls.attribute_map.items() if name in defaults}
    if "max_position_embeddings" not in defaults and "max_seq_len" in defaults:
        aliases.setdefault("max_position_embeddings", "max_seq_len")
    return {
        "defaults": defaults,
        "aliases": aliases,
        "spellings": spellings,
        "old_spellings": sorted(old_spellings - shared - set(defaults)),
        "also_read": sorted(read - old_spellings - shared - set(defaults)),
        "root": model.base_model_prefix,
        "ignored": convert_to_wildcards(model._keys_to_ignore_on_load_unexpected),
        "activations": sorted(activations.ACT2FN),
        "canonical": canonical,
        "resolved": [resolved, standard],
    }


@single_threaded()
def shapes(config: Json) -> Json:
    """The tensors that a checkpoint with this config is saved as, and the config with derived values filled in."""
    resolved = build_config(config)
    with torch.device("meta"):
        meta_model = transformers.AutoModelForCausalLM.from_config(resolved)
    if meta_model.num_parameters() > MAX_PARAMETERS:
        raise ValueError(f"the small model still has {meta_model.num_parameters()} parameters")
    # Saving may rename, split or drop tensors, so the model is saved once for each set of parameters.
    signature = repr([config["model_type"]] + [(name, value.shape) for name, value in meta_model.named_parameters()])
    if signature not in saved_shapes:
        with tempfile.TemporaryDirectory() as directory:
            transformers.AutoModelForCausalLM.from_config(build_config(config)).save_pretrained(directory)
            with safe_open(Path(directory, "model.safetensors"), "pt") as file:
                names = file.keys()
                saved_shapes[signature] = {name: file.get_slice(name).get_shape() for name in names}
    return {"shapes": saved_shapes[signature], "resolved": get_config_values(resolved)}


def noise(probe: Json, others: list[Json]) -> float:
    """The largest deviation of this probe's rows in the `others` runs, relative to the RMS row norm."""
    rows = probe["rows"]
    same = [other["rows"] for other in others if (other["stage"], other["name"]) == (probe["stage"], probe["name"])]
    change = max((float((other - rows).norm(dim=1).max()) for other in same), default=0.0)
    return float(f"{change / (float(rows.norm()) / len(rows) ** 0.5 or 1):.1e}")


@single_threaded()
def trace(directory: str, tokens: list[int], positions: list[int]) -> list[Json]:
    """Sampled activation rows of each stage in execution order, with their noise."""
    # Eager attention is the only kind that applies every soft cap.
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if loading["missing_keys"]:
        raise ValueError(f"transformers found no {sorted(loading['missing_keys'])[0]} in its own checkpoint")
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    probes: list[Json] = []

    def record(stage: int, name: str, values: Any) -> None:
        values = values[0] if isinstance(values, tuple | list) and values else values
        if torch.is_tensor(values) and values.shape[:-1] in ((1, len(tokens)), (len(tokens),)):
            rows = values.reshape(len(tokens), -1)[positions].float()
            if not rows.isfinite().all():
                raise ValueError(f"the activations at {name} are not finite")
            if not probes or probes[-1]["stage"] != stage or not torch.equal(probes[-1]["rows"], rows):
                probes.append({"stage": stage, "name": name, "rows": rows})

    def record_input(module: Any, stage: int, name: str) -> None:
        module.register_forward_pre_hook(lambda _, inputs: record(stage, name, inputs))

    def record_output(module: Any, stage: int, name: str) -> None:
        module.register_forward_hook(lambda _, __, output: record(stage, name, output))

    record_input(layers[0], 0, "embedding")
    for stage, layer in enumerate(layers, 1):
        for name, module in layer.named_modules():
            own = module.named_parameters(recurse=False)
            if any(weight.ndim == 2 and "bias" not in leaf for leaf, weight in own) and "norm" not in name:
                record_input(module, stage, name)
        record_output(layer, stage, "output")
    record_input(model.get_output_embeddings(), len(layers) + 1, "head")

    def run() -> list[Json]:
        probes.clear()
        batch = torch.tensor([tokens])
        record(len(layers) + 1, "logits", model(batch, attention_mask=torch.ones_like(batch), use_cache=False).logits)
        return probes.copy()

    def run_jittered(seed: int) -> list[Json]:
        table = model.get_input_embeddings().weight
        table *= 1 + JITTER * torch.randn(table.shape, generator=torch.Generator().manual_seed(seed))
        return run()

    with torch.no_grad():
        exact = run()
        jittered = [probe for seed in range(JITTERED_RUNS) for probe in run_jittered(seed)]
    return [probe | {"rows": probe["rows"].tolist(), "noise": noise(probe, jittered)} for probe in exact]


OPERATIONS: dict[str, Callable[..., Any]] = {"config_class": config_class, "shapes": shapes, "trace": trace}
