"""A quantised output head."""

import peft
import pytest
from vllm.lora.request import LoRARequest

import nmgen
from engines import assert_answers, engine, error_of, kinds_of, packed, random_model

HEAD = "w4a16"
ON_REQUEST = {"additional_config": {"nmgen": {"head": HEAD}}}


@pytest.mark.parametrize(
    ("model_type", "tied", "is_packed"),
    [("llama", False, True), ("phi", False, False), ("llama", True, True), ("gemma", True, False)],
)
def test_it_serves_and_reloads_with_a_padded_vocabulary(model_type, tied, is_packed, tmp_path):
    """Phi's head has a bias, and Gemma's is the embedding itself."""
    sizes = {"vocab_size": 100, "intermediate_size": 1024, "num_key_value_heads": 4}
    settings, options = {"tie_word_embeddings": tied, **sizes}, ["--prune=2:4", f"--head={HEAD}"]
    first, second = (
        packed(random_model(model_type, **settings), tmp_path / name, *options[: 1 + is_packed]) for name in "ab"
    )
    references = [nmgen.load(folder, head=None if is_packed else HEAD) for folder in (first, second)]
    with engine(first, **{} if is_packed else ON_REQUEST) as llm:
        assert_answers(llm, references[0])
        heads = [kind for kinds in kinds_of(llm)[0].values() for kind in kinds if kind.quant != "none"]
        assert [(kind.n, kind.k, kind.pattern) for kind in heads] == [(100, 256, "dense")]
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert_answers(llm, references[1])


def test_a_lora_adapter_serves_beside_it(tmp_path):
    folder = packed(random_model(), tmp_path, "--prune=2:4")
    lora = peft.LoraConfig(r=8, target_modules=["o_proj", "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(nmgen.load(folder, head=HEAD), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with engine(
        folder, enable_lora=True, max_lora_rank=8, lora_target_modules=["o_proj", "lm_head"], **ON_REQUEST
    ) as llm:
        assert_answers(llm, adapted, slack=2, lora_request=LoRARequest("own", 1, str(tmp_path / "adapter")))
        assert error_of(llm, adapted) > 0.2


@pytest.mark.parametrize(
    ("given", "message"),
    [({"head": HEAD}, "packed already"), ({"head": "none"}, "not 'none'"), ({"heads": HEAD}, "takes only a quant")],
)
def test_a_wrong_request_is_named(given, message, tmp_path):
    folder = packed(random_model(), tmp_path, f"--head={HEAD}")
    with pytest.raises(nmgen.Error, match=message), engine(folder, additional_config={"nmgen": given}):
        pass
