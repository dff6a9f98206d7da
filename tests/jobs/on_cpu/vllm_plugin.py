"""vLLM loads a platform's entry point before it can import the platform itself."""


def platform_name():
    return "on_cpu.vllm_platform.Platform"
