"""`--quantization qops` in vLLM and SGLang. docs/internals/architecture.md says how a weight gets there."""
