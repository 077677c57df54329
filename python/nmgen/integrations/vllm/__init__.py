"""The plug-in for vLLM, whose entry point is the package _nmgen_vllm."""
