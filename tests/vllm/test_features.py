"""vLLM's features, on converted layers."""

import shutil

import peft
import pytest
import torch
from vllm.lora.request import LoRARequest

from engines import (
    assert_answers,
    assert_compiled_ahead,
    engine,
    error_of,
    kinds_of,
    packed,
    random_model,
    reference_for,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_a_compiled_graph_is_not_reused_for_another_quant_in_the_same_folder(tmp_path, monkeypatch):
    """The two layouts have the same size, so only the answers would show it."""
    keys = set()
    for quant in ("w8a16-int8", "w8a16-fp8"):
        folder = packed(random_model("qwen2"), tmp_path / "model", "--prune=2:4", f"--quant={quant}")
        torch.compiler.reset()
        with engine(folder, enforce_eager=False) as llm, monkeypatch.context() as patch:
            patch.setenv("NMGEN_NO_COMPILE", "1")
            assert_answers(llm, reference_for(folder))
            config = llm.llm_engine.vllm_config
            keys.add(str(config.compile_factors()) if hasattr(config, "compile_factors") else config.compute_hash())
        shutil.rmtree(tmp_path / "model")
    assert len(keys) == 2


def test_a_lora_adapter_serves_with_the_activation_apart(tmp_path):
    folder = packed(random_model(), tmp_path, "--prune=2:4", "--quant=w4a16")
    base = reference_for(folder)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    with engine(folder, enable_lora=True, max_lora_rank=8) as llm:
        assert_answers(llm, adapted.eval(), slack=2, lora_request=LoRARequest("own", 1, str(tmp_path / "adapter")))
        assert error_of(llm, adapted) > 0.5
        assert_compiled_ahead(llm, folder, "--tp=1", "--lora")


def test_reloading_writes_new_weights_in_place_and_refuses_another_pattern(tmp_path):
    rules = ["--prune=2:4", "--prune=*.v_proj=dense", "--prune=*.o_proj=dense"]
    first, second = (packed(random_model("qwen2"), tmp_path / name, *rules) for name in ("first", "second"))
    other = packed(random_model("qwen2"), tmp_path / "other", "--prune=2:8")
    with engine(first) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert_answers(llm, reference_for(second))
        with pytest.raises(Exception, match="another shape, pattern or quant"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})


@needs_gpu
def test_it_wakes_from_sleep(tmp_path):
    folder = packed(random_model(), tmp_path, "--prune=2:4", "--quant=w4a16")
    reference = reference_for(folder)
    with engine(folder, enable_sleep_mode=True, enforce_eager=False) as llm:
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            if level == 2:
                llm.collective_rpc("reload_weights")
            assert_answers(llm, reference)


def test_tensor_parallel_cuts_may_fall_anywhere(two_ranks, tmp_path):
    """Both ranks have the one key head, down_proj is permuted, and the other layers are cut inside a block."""
    sizes = {"hidden_size": 384, "intermediate_size": 320, "vocab_size": 150}
    model = random_model("qwen2", num_attention_heads=6, num_key_value_heads=1, **sizes)
    rules = ["--prune=2:4", "--prune=*.[qkvo]_proj=dense", "--prune=*.gate_proj=dense", "--prune=*.up_proj=dense"]
    folder = packed(model, tmp_path, *rules, "--permute", "--quant=w8a16-fp8,block", "--head=w8a16-fp8,block")
    with engine(folder, tensor_parallel_size=2) as llm:
        assert_answers(llm, reference_for(folder))
        shapes = [{name: [(kind.n, kind.k) for kind in own] for name, own in rank.items()} for rank in kinds_of(llm)]
        assert [rank["o_proj"] for rank in shapes] == [[(384, 192)], [(384, 256)]]
        assert [rank["down_proj"] for rank in shapes] == [[(192, 320)], [(256, 320)]]
        assert [rank["lm_head"] for rank in shapes] == [[(96, 384)], [(150, 384)]]  # Words 96 to 150, of 192.
        assert_compiled_ahead(llm, folder, "--tp=2")


def test_pipeline_stages_hold_their_own_blocks(two_ranks, tmp_path):
    folder = packed(random_model(num_hidden_layers=2), tmp_path, "--prune=*.0.*=2:4", "--prune=*.1.*=2:8")
    with engine(folder, pipeline_parallel_size=2) as llm:
        assert_answers(llm, reference_for(folder))
        assert [{kind.pattern for own in rank.values() for kind in own} for rank in kinds_of(llm)] == [{"2:4"}, {"2:8"}]
