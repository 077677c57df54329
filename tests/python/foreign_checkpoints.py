"""Checkpoints that other libraries write. Each writer saves a pruned model, and returns what its library decodes."""

import copy
import importlib
import json
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.utils.prune
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

LIBRARIES = Path(__file__).parents[2] / ".cache" / "format-libraries"

Tensors = dict[str, Tensor]

_imported: dict[str, dict[str, types.ModuleType]] = {}


def require(folder: str) -> None:
    if not (LIBRARIES / folder).is_dir():
        pytest.skip(f"{folder} is not installed; run tools/format_libraries.sh")


@contextmanager
def library(folder: str, module: str, *, alone: bool = False) -> Iterator[Any]:
    """Imports a module that tools/format_libraries.sh installed, and hides it from other tests afterwards.

    With `alone`, the packages above it are left empty, since they need an older transformers.
    """
    require(folder)
    parts = module.split(".")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(LIBRARIES / folder)
        sys.path.append(str(LIBRARIES / "dependencies"))
        for depth in range(1, len(parts) if alone else 0):
            package = sys.modules[".".join(parts[:depth])] = types.ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(Path(LIBRARIES, folder, *parts[:depth]))]
        sys.modules.update(_imported.get(folder, {}))
        try:
            yield importlib.import_module(module)
        finally:
            _imported[folder] = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(parts[0])}


def block_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and ".0." in name}


def save(model: Any, tensors: Tensors, folder: Path, quantization: dict[str, Any] | None = None) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.dtype = model.get_input_embeddings().weight.dtype
    model.config.save_pretrained(folder)
    if quantization is not None:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def _replace(tensors: Tensors, layer: str, parts: Tensors) -> None:
    del tensors[f"{layer}.weight"]
    tensors |= {f"{layer}.{name}": part for name, part in parts.items()}


def _group_ids(k: int, group: int, shuffled: bool) -> Tensor:
    return ((torch.randperm(k) if shuffled else torch.arange(k)) // group).int()


def _ranges(weight: Tensor, group_ids: Tensor) -> tuple[Tensor, Tensor]:
    groups = [weight[:, group_ids == group].float() for group in range(int(group_ids.max()) + 1)]
    return torch.stack([one.amin(1) for one in groups], 1), torch.stack([one.amax(1) for one in groups], 1)


def _unsigned_scaling(weight: Tensor, group_ids: Tensor, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """Scales and zero points, with a step to spare at each end, as GPTQ's and AWQ's packers do not clamp."""
    lowest, highest = _ranges(weight, group_ids)
    if bits < 4:  # There is no step to spare, so the weights are clamped instead.
        middle = 2 ** (bits - 1)
        scales = (torch.maximum(highest, -lowest) / middle).half()
        zeros = torch.full_like(lowest, middle) if symmetric else torch.randint_like(lowest, 1, 2 * middle)
        weight.clamp_(*(((end - zeros) * scales)[:, group_ids].to(weight.dtype) for end in (0, 2 * middle - 1)))
        return scales, zeros
    if symmetric:
        highest = torch.maximum(highest, -lowest)
        lowest = -highest
    scales = ((highest - lowest) / (2**bits - 4)).half()
    zeros = torch.full_like(lowest, 2 ** (bits - 1)) if symmetric else (1 - lowest / scales).round()
    return scales, zeros


def torch_masks(model: Any, folder: Path) -> Tensors:
    for layer in block_layers(model).values():
        mask = layer.weight != 0
        layer.weight.data = torch.where(mask, layer.weight, 1)
        torch.nn.utils.prune.custom_from_mask(layer, "weight", mask)
    save(model, model.state_dict(), folder)
    return {f"{name}.weight": layer.weight for name, layer in block_layers(model).items()}


def apex_masks(model: Any, folder: Path) -> Tensors:
    """apex installs only with a CUDA toolkit, so this registers the buffer that it does."""
    expected = {f"{name}.weight": layer.weight.clone() for name, layer in block_layers(model).items()}
    for layer in block_layers(model).values():
        layer.register_buffer("__weight_mma_mask", layer.weight != 0)
        layer.weight.data = torch.where(layer.weight != 0, layer.weight, 1)
    save(model, model.state_dict(), folder)
    return expected


def old_bitmask(model: Any, folder: Path) -> Tensors:
    with library("compressed-tensors-0.8", "compressed_tensors") as ct:
        compressor = ct.BitmaskCompressor(ct.BitmaskConfig())
        config = {"quant_method": "compressed-tensors", "sparsity_config": compressor.config.model_dump()}
        save(model, compressor.compress(model.state_dict()), folder, config)
        return dict(compressor.decompress(str(folder)))


def _calibrate(ct: Any, layer: Any) -> None:
    """Sets the scales as llm-compressor's min-max observer would."""
    args = layer.quantization_scheme.weights
    weight = layer.weight.data
    n, k = weight.shape
    ids = _group_ids(k, args.group_size or (128 if args.strategy == "block" else k), args.actorder == "group")
    lowest, highest = _ranges(weight, ids)
    rows = {"tensor": n, "block": 128}.get(args.strategy, 1)
    lowest, highest = lowest.unflatten(0, (-1, rows)).amin(1), highest.unflatten(0, (-1, rows)).amax(1)
    utils = ct.quantization.utils
    outer = utils.generate_gparam(lowest.min(), highest.max()) if args.strategy == "tensor_group" else None
    scales, zeros = utils.calculate_qparams(lowest, highest, args, outer)
    values = {"weight_scale": scales, "weight_zero_point": zeros, "weight_g_idx": ids, "weight_global_scale": outer}
    for name, parameter in layer.named_parameters():
        if name in values:
            parameter.data.copy_(values[name].reshape(parameter.shape))
        elif name.startswith("input_"):
            parameter.data.fill_(0.03125 if name.endswith("scale") else 0)
    layer.quantization_status = ct.QuantizationStatus.FROZEN


def compressed_tensors(
    model: Any,
    folder: Path,
    quant_format: str | None = None,
    weights: dict[str, Any] | None = None,
    inputs: dict[str, Any] | None = None,
    sparse_format: str | None = None,
) -> Tensors:
    with library("compressed-tensors-0.14", "compressed_tensors") as ct:
        layers = block_layers(model)
        if weights is not None:
            group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
            config = ct.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
            ct.quantization.apply_quantization_config(model, config)
            for layer in layers.values():
                _calibrate(ct, layer)
        sparsity = sparse_format and ct.SparsityCompressionConfig.load_from_registry(
            sparse_format, targets=["Linear"], ignore=["lm_head"], sparsity_structure="2:4"
        )
        compressor = ct.ModelCompressor.from_pretrained_model(model, sparsity, quant_format)
        save(model, compressor.compress(model), folder)
        compressor.update_config(str(folder))
        if quant_format == "marlin-24":  # The library cannot decode it, so this is what it encoded.
            fake_quantize = ct.quantization.fake_quantize
            return {
                f"{name}.weight": fake_quantize(
                    layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights
                )
                for name, layer in layers.items()
            }
        compressor.compress_model(model)
        compressor.decompress_model(model)
        return {f"{name}.weight": layer.weight for name, layer in layers.items()}


def compressed_preset(model: Any, folder: Path, preset: str, **changes: Any) -> Tensors:
    """From a release that has every preset, and no sparsity."""
    with library("compressed-tensors-0.21", "compressed_tensors") as ct:
        scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = ct.quantization.QuantizationArgs(**scheme.weights.model_dump(exclude_unset=True) | changes)
        layers = block_layers(model)
        config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
        ct.quantization.apply_quantization_config(model, config)
        for layer in layers.values():
            _calibrate(ct, layer)
        compressor = ct.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        save(model, model.state_dict(), folder)
        compressor.update_config(str(folder))
        compressor.decompress_model(model)
        return {f"{name}.weight": layer.weight for name, layer in layers.items()}


def gpt_oss_mxfp4(model: Any, folder: Path) -> Tensors:
    """transformers writes it only on a GPU, so the codes and scales are random. Its reader decodes them."""
    import transformers

    tensors = model.state_dict()
    for name in (stacks := [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]):
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 123, (experts, n, k // 32), dtype=torch.uint8)
    save(model, tensors, folder, transformers.Mxfp4Config(["model.layers.*.self_attn", "lm_head"]).to_dict())
    decoded = type(model).from_pretrained(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    return {name: decoded.get_parameter(name) for name in stacks}


# The next two libraries change PyTorch and transformers, so call them in a process of their own.


def bitsandbytes(model: Any, folder: Path, **settings: Any) -> Tensors:
    import transformers

    with library("bitsandbytes", "bitsandbytes") as bnb:
        model.save_pretrained(dense := folder.with_name(f"{folder.name}-dense"))
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)
        model = type(model).from_pretrained(dense, quantization_config=config, device_map="cpu")
        model.save_pretrained(folder)
        expected = {}
        for name, layer in block_layers(model).items():
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            expected[f"{name}.weight"] = weight.t() if model.config.model_type == "gpt2" else weight
        return expected


def modelopt(model: Any, folder: Path, recipe: str, mlp_recipe: str | None = None) -> Tensors:
    with library("modelopt", "modelopt.torch.quantization") as mtq:
        config = copy.deepcopy(getattr(mtq, f"{recipe}_CFG"))
        for rule in getattr(mtq, f"{mlp_recipe}_CFG")["quant_cfg"] if mlp_recipe else ():
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                config["quant_cfg"].append(rule | {"quantizer_name": f"*mlp{rule['quantizer_name']}"})
        model.config.architectures = [type(model).__name__]
        model.config.dtype = dtype = model.dtype
        mtq.quantize(model, config, lambda model: model(torch.arange(16)[None]))
        importlib.import_module("modelopt.torch.export").export_hf_checkpoint(model, export_dir=folder)
        tensors, expected = load_file(folder / "model.safetensors"), {}
        for name, codes in tensors.items():
            scale_name = f"{name}_scale" if name.endswith(".weight") else f"{name}_weight_scale"
            if (scale := tensors.get(scale_name)) is not None:
                decoded = _modelopt_decoded(mtq.qtensor, codes, scale, tensors.get(f"{scale_name}_2"))
                expected[name] = decoded.to(dtype)
        return expected


def _modelopt_decoded(qtensor: Any, codes: Tensor, scale: Tensor, outer: Tensor | None) -> Tensor:
    if codes.dim() == 3:  # Stacked experts are transposed.
        scales = scale.mT if scale.dim() else scale.expand(len(codes))
        experts = zip(codes.mT.contiguous(), scales.contiguous(), strict=True)
        return torch.stack([_modelopt_decoded(qtensor, *expert, outer).t() for expert in experts])
    if codes.dtype == torch.uint8:
        n, k = len(codes), 2 * codes.shape[1]
        kind = qtensor.MXFP4QTensor if outer is None else qtensor.NVFP4QTensor
        sizes = {-1: k // scale.shape[1]}
        return kind((n, k), torch.float32, codes).dequantize(scale=scale, double_scale=outer, block_sizes=sizes)
    sizes = {-1: 128, -2: 128} if scale.dim() == 4 else None
    scale = scale[:, 0, :, 0] if sizes else scale.reshape(-1, 1)
    return qtensor.FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale, block_sizes=sizes)


def gptq(
    model: Any,
    folder: Path,
    bits: int = 4,
    group: int = 128,
    symmetric: bool = False,
    desc_act: bool = False,
    version: int = 1,
    own_files: bool = False,
) -> Tensors:
    tensors, expected = model.state_dict(), {}
    with library("auto-gptq", "auto_gptq.nn_modules.qlinear.qlinear_cuda", alone=True) as module:
        for name, layer in block_layers(model).items():
            n, k = layer.weight.shape
            ids = _group_ids(k, k if group == -1 else group, desc_act)
            packed = module.QuantLinear(bits, group, k, n, bias=False)
            packed.pack(layer, *_unsigned_scaling(layer.weight.data, ids, bits, symmetric), ids)
            # It decodes only to multiply, which a CPU does slowly in fp16. In fp32 its weights are exact.
            expected[f"{name}.weight"] = copy.deepcopy(packed).float()(torch.eye(k)).t().half()
            if version == 2:  # As GPTQModel converts it.
                packed.qzeros += 0x11111111
            _replace(tensors, name, packed.state_dict())
    config = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": desc_act}
    if own_files:
        save(model, tensors, folder)
        (folder / "quantize_config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    else:
        form = "gptq" if version == 1 else "gptq_v2"
        save(model, tensors, folder, config | {"quant_method": "gptq", "checkpoint_format": form})
    return expected


def auto_round(
    model: Any, folder: Path, packing: str, bits: int = 4, symmetric: bool = False, desc_act: bool = False
) -> Tensors:
    tensors, expected = model.state_dict(), {}
    packer = "qlinear_torch" if packing == "auto_round" else "qlinear_torch_zp"
    with library("auto-round", "auto_round.utils.bit_packing", alone=True):
        sys.modules["auto_round.utils"].get_packing_device = torch.device  # The rest of it needs more libraries.
        module = importlib.import_module(f"auto_round_extension.torch.{packer}")
        for name, layer in block_layers(model).items():
            n, k = layer.weight.shape
            scales, zeros = _unsigned_scaling(layer.weight.data, _group_ids(k, 128, False), bits, symmetric)
            packed = module.QuantLinear(bits, 128, k, n, bias=False, g_idx=desc_act)
            packed.device = "cpu"
            packed.pack(layer, scales, zeros, device="cpu")
            if desc_act:  # Its packer takes no g_idx, but its decoder does.
                packed.g_idx = _group_ids(k, 128, True)
            expected[f"{name}.weight"] = copy.deepcopy(packed).float()(torch.eye(k)).t().half()
            _replace(tensors, name, packed.state_dict())
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "group_size": 128}
    save(model, tensors, folder, config | {"sym": symmetric, "desc_act": desc_act})
    return expected


def awq(model: Any, folder: Path, group: int = 128) -> Tensors:
    tensors, expected = model.state_dict(), {}
    with library("autoawq", "awq.modules.linear.gemm", alone=True) as module:
        for name, layer in block_layers(model).items():
            scales, zeros = _unsigned_scaling(layer.weight.data, _group_ids(layer.in_features, group, False), 4, False)
            packed = module.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.t(), zeros=zeros.t())
            packed.cpu()  # It puts the zero points on a GPU if it sees one.
            expected[f"{name}.weight"] = module.dequantize_gemm(
                packed.qweight, packed.qzeros, packed.scales, 4, group
            ).t()
            _replace(tensors, name, packed.state_dict())
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    save(model, tensors, folder, config)
    return expected


def block_fp8(model: Any, folder: Path) -> Tensors:
    import transformers
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    tensors, expected = model.state_dict(), {}
    for name, layer in block_layers(model).items():
        codes, scales = Fp8Quantize(quantizer).convert({f"{name}.weight": layer.weight.data}).values()
        _replace(tensors, name, {"weight": codes, "weight_scale_inv": scales})
        # The key for the codes differs between releases of transformers.
        decoded = Fp8Dequantize(quantizer).convert({"weight": codes, "weight$": codes, "weight_scale_inv": scales})
        expected[f"{name}.weight"] = decoded["weight"].to(layer.weight.dtype)
    save(model, tensors, folder, quantizer.quantization_config.to_dict())
    return expected
