"""nmgen as a quantisation back end of transformers.

    register   joins transformers and PEFT once they are imported
    config     NmgenConfig
    quantizer  the hooks that `from_pretrained` and `save_pretrained` call
    weights    how a stored or a dense weight becomes a stand-in as it loads
    stand_ins  how stand-ins become sparse layers
    loading    nmgen.load
    saving     nmgen.save, and what `save_pretrained` needs beyond the hooks

`config`, `quantizer` and `weights` import transformers, so `import nmgen` leaves them until they are needed.
"""
