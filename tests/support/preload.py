"""Imported once by the fork server, so that every rank of every test starts with the libraries loaded."""

import gc
import importlib
import importlib.util
import logging
import os

os.environ.update(OMP_NUM_THREADS="1", MEGARL_THREADS="1", GLOO_SOCKET_IFNAME="lo")

from megarl.families.registry import FAMILIES
from megarl.runtime import device

device.prepare_environment()
device.select()
modules = [
    "megarl.startup.train_job",
    "megarl.startup.build_loop",
    "megarl.startup.setup_api",
    "megarl.commands.convert",
    "transformers.models.auto.tokenization_auto",
]
folders = {family.model_type.removesuffix("_text") for family in FAMILIES.values()}
modules += [f"transformers.models.{name}.modeling_{name}" for name in sorted(folders)]
modules += ["megarl.startup.build", "megarl.startup.eval_job", "transformers.models.auto.processing_auto"]
modules += ["megatron.core.models.gpt.experimental_attention_variant_module_specs", "megatron.core.models.mimo"]
if importlib.util.find_spec("vllm"):
    modules += ["vllm.engine.llm_engine", "vllm.v1.worker.cpu.standalone_model_runner", "megarl.runtime.cpu.worker"]
    modules += [
        f"vllm.model_executor.models.{name}"
        for name in ("transformers", "granite", "mistral", "mixtral", "qwen3", "qwen3_moe")
    ]
    modules += [f"vllm.model_executor.models.{name}" for name in ("deepseek_v2", "gemma3", "glm4_moe", "idefics3")]
    modules += ["vllm.model_executor.models.nemotron_h"]
    modules += ["vllm.model_executor.models.qwen3_vl", "vllm.models.qwen3_5", "vllm.model_executor.models.qwen3_5"]
    modules += ["vllm.model_executor.layers.quantization.online.base", "vllm.renderers.hf"]
    # On a cold cache each rank would start an interpreter to look at a model class that is imported already.
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
for name in modules:
    importlib.import_module(name)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # fills a cache
# Each rank of a run times a few kernels for its predictions, ten times over. Once will do, and saves 0.4 s.
importlib.import_module("megarl.runtime.microbenchmarks")._seconds.__defaults__ = 1, 1
# An engine sets its 385 loggers to the level that they have, and each time Python visits every logger: 0.3 s in all.
set_level = logging.Logger.setLevel
logging.Logger.setLevel = lambda logger, level: None if level == logger.level else set_level(logger, level)
# With more ranks than cores, a collective takes half the CPU time if the gloo threads that it wakes preempt no one.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.freeze()  # vLLM collects often, and walking all of this would copy it into each fork
gc.unfreeze = lambda: None  # as an engine closes it would undo that, just before the rank exits
