"""The settings that advice turns, and the names that jobs give them."""

import re
from functools import cache
from typing import Literal

from ..events import OptionSet

Knob = Literal[
    "batch",
    "token_batch",
    "eval_batch",
    "accumulation",
    "sequence_length",
    "width",
    "layers",
    "activation_checkpointing",
    "shard",
    "zero_stage",
    "offload",
    "low_memory_load",
    "fp16",
    "bf16",
    "scale_tolerance",
    "learning_rate",
    "clip",
    "workers",
    "steps",
    "epochs",
    "resume",
    "weights_only",
    "keep",
    "save_interval",
    "timeout",
    "find_unused",
    "port",
    "processes",
    "evaluate",
    "train",
    "model",
]

_NAMES: dict[Knob, str] = {
    "batch": "per_device_train_batch_size train_micro_batch_size_per_gpu micro_batch_size "
    "local_batch_size batch_size batchsize max_sentences ims_per_batch",
    "token_batch": "max_tokens",
    "eval_batch": "per_device_eval_batch_size eval_batch_size batch_size_valid val_batch_size",
    "accumulation": "gradient_accumulation_steps update_freq accumulate_grad_batches accum_iter "
    "g_accum_gradients accumulate_gradients",
    "sequence_length": "max_seq_length model_max_length block_size seq_length seq_len cutoff_len "
    "tokens_per_sample n_ctx",
    "width": "emb_dim n_embd n_embed hidden_size d_model",
    "layers": "n_layers n_layer num_layers num_hidden_layers",
    "activation_checkpointing": "gradient_checkpointing checkpoint_activations grad_checkpointing "
    "activation_checkpointing recompute_activations",
    "shard": "ddp_backend fsdp use_distributed_optimizer",
    "zero_stage": "zero_stage stage",
    "offload": "offload_optimizer offload_optimizer_device cpu_offload optimizer_cpu_offload",
    "low_memory_load": "use_sharded_state",
    "fp16": "fp16 memory_efficient_fp16",
    "bf16": "bf16",
    "scale_tolerance": "fp16_scale_tolerance",
    "learning_rate": "learning_rate lr base_lr",
    "clip": "max_grad_norm clip_norm clip_grad gradient_clip_val clip_grad_norm",
    "workers": "dataloader_num_workers num_workers workers",
    "steps": (
        "max_steps max_update train_iters max_iter max_iters max_train_steps steps num_steps "
        "total_iters total_steps n_updates n_steps num_iters max_iterations"
    ),
    "epochs": "n_epochs total_epochs num_train_epochs max_epochs max_epoch num_epochs epochs",
    "resume": "resume_from_checkpoint restore_file resume_from resume",
    "weights_only": "finetune_from_model finetune",
    "keep": "save_total_limit keep_interval_updates",
    "save_interval": "save_steps save_interval_updates save_interval save_every",
    "timeout": "ddp_timeout",
    "find_unused": "ddp_find_unused_parameters find_unused_parameters",
    "port": "master_port main_process_port",
    "processes": "nproc_per_node num_processes num_gpus",
    "evaluate": "evaluate eval eval_only only_eval evaluate_only test test_only only_test validate "
    "validate_only val_only do_eval do_predict do_test inference predict skip_train no_train",
    "train": "do_train",
    "model": "model_name_or_path model_name",
}
_KNOBS: dict[str, Knob] = {name: knob for knob, names in _NAMES.items() for name in names.split()}
# Everyday words, which count only as flags or as quoted keys.
_COMMON = {
    "stage", "lr", "steps", "epochs", "workers", "resume", "eval", "test", "validate", "evaluate",
    "inference", "predict", "finetune", "fsdp", "fp16", "bf16",
}  # fmt: skip

OPTION_PATTERNS = [
    "--[a-z]",
    '"stage": ',
    *(f"(?i){name}" for name in _KNOBS if name not in _COMMON),
]


def knob_of(name: str) -> Knob | None:
    return _KNOBS.get(name.lstrip("-").rpartition(".")[2].lower().replace("-", "_"))


@cache
def _setting() -> re.Pattern[str]:
    return re.compile(
        r"""(?<![\w\[-])(?P<flag>--[A-Za-z][\w.-]{0,60})"""
        r"""(?:(?:=|['"], ?['"]| +)['"]?(?P<argument>[^\s'",\\\]-][^\s'",\\\]]{0,400}))?"""
        r"""|(?<![\w-])(?P<quote>['"]?)(?P<key>[A-Za-z][\w.]{0,60})(?P=quote)"""
        r"""(?: ?[:=] *| \.{3,} *)['"\[]?(?P<value>[^\s'",\])}]{1,400})"""
    )


def options_in(text: str) -> list[OptionSet]:
    """The known settings in a command line or in a dump of the configuration."""
    found = []
    for match in (
        _setting().finditer(text) if not text.lstrip().startswith(("usage:", "[-")) else ()
    ):
        name = match["flag"] or match["key"]
        if knob_of(name) and (match["flag"] or match["quote"] or name not in _COMMON):
            found.append(OptionSet(name=name, value=match["argument"] or match["value"] or ""))
    return found
