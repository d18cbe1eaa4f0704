"""Changes to train.py: faults, each written after a public bug report, and changes that leave the training the same."""

from typing import NamedTuple


class Fault(NamedTuple):
    """`place` is a regular expression for the kind and the name of the first thing that the fault changes."""

    switch: str
    both: str  # the switches that the baseline has too
    step: int
    place: str
    report: str  # under https://github.com/


class Harmless(NamedTuple):
    switch: str
    both: str = ""


# A fault that changes every tensor of a kind at once may be named by any of them.
FAULTS = (
    Fault("weights_not_loaded", "", 1, r"weights stem\.conv\.weight", "pytorch/examples/issues/1029"),
    Fault("normalized_twice", "", 1, "input .*", "soumith/imagenet-multiGPU.torch/pull/18"),
    Fault("workers_repeat", "workers augment", 2, "input .*", "xingyizhou/CenterNet/issues/233"),
    Fault("no_set_epoch", "", 4, "input .*", "kan-bayashi/ParallelWaveGAN/issues/177"),
    Fault("ranks_share_data", "ddp", 1, "input .*", "Boese0601/MagicDance/issues/55"),
    Fault("sampler_seed_by_rank", "ddp", 1, "input .*", "NVlabs/LongLive/issues/71"),
    Fault("left_in_eval", "batch_norm", 4, r"output stem\.norm", "wkentaro/pytorch-fcn/issues/57"),
    Fault("reshape_for_transpose", "", 1, r"output (stem|blocks\.0\.norm1)", "zamanzadeh/CARLA/issues/16"),
    Fault("attention_scale", "", 1, r"output blocks\.0\.attention(\.out)?", "lucidrains/vit-pytorch/issues/65"),
    Fault("tanh_gelu", "", 1, r"output blocks\.0\.mlp(\.[12])?", "kyutai-labs/pocket-tts/pull/278"),
    Fault("layer_norm_eps", "", 1, r"output blocks\.0\.norm1", "huggingface/candle/pull/271"),
    Fault("softmax_twice", "", 1, "output .*loss|gradient .*", "Lightning-Universe/lightning-bolts/issues/654"),
    Fault("no_zero_grad", "", 2, "gradient .*", "facebookresearch/nwm/issues/16"),
    Fault("zero_grad_each_part", "accumulate", 1, "gradient .*", "bytetriper/RAE/issues/67"),
    Fault("unscaled_accumulation", "accumulate", 1, "gradient .*", "karpathy/nanoGPT/issues/206"),
    Fault("accumulate", "unlabelled", 1, "output .*loss|gradient .*", "huggingface/transformers/issues/24725"),
    Fault("frozen", "", 1, r"gradient blocks\.1\.mlp\..*", "allenai/rslearn/pull/199"),
    Fault("reentrant", "clip", 1, r"gradient stem\..*", "mlfoundations/open_clip/issues/573"),
    Fault("clip_before_unscale", "clip grad_scaler", 1, "gradient .*", "rwth-i6/returnn/issues/1590"),
    Fault("clip_after_step", "clip", 1, "gradient .*", "jongwook/onsets-and-frames/issues/24"),
    Fault("clip_each_part", "clip accumulate", 1, "gradient .*", "huggingface/transformers/issues/1563"),
    Fault("scheduler_each_batch", "", 2, "hyperparameter .*", "ivadomed/ivadomed/pull/55"),
    Fault("decayed_norms", "", 1, "hyperparameter .*norm.*", "deepspeedai/DeepSpeedExamples/pull/755"),
    Fault("head_not_in_optimizer", "", 1, r"update head\..*", "zjunlp/HVPNeT/issues/5"),
    Fault("new_optimizer_each_epoch", "constant_rate", 4, "update .*", "alan-turing-institute/deepsensor/issues/47"),
    Fault("tensorflow_momentum", "batch_norm", 1, r"buffer stem\.norm\..*", "pytorch/vision/issues/8250"),
    Fault("validated_in_train_mode", "batch_norm", 4, r"buffer stem\.norm\..*", "wolny/pytorch-3dunet/issues/53"),
    Fault("bypassed_ddp", "ddp", 1, "ranks .*", "intel/e2eAIOK/pull/198"),
)

HARMLESS = (
    Harmless("renamed"),
    Harmless("regrouped"),
    Harmless("group_for_each"),
    Harmless("foreach"),
    Harmless("fused"),
    Harmless("zeros_for_none"),
    Harmless("accumulate"),
    Harmless("ddp"),
    Harmless("fsdp"),
    Harmless("compile"),
    Harmless("bf16"),
    Harmless("fp16 grad_scaler"),
    Harmless("manual_attention"),
    Harmless("workers"),
    Harmless("threads"),
    Harmless("checkpoint", "batch_norm dropout clip"),
    Harmless("grad_scaler", "batch_norm dropout clip"),
    Harmless("channels_last", "batch_norm dropout clip"),
    Harmless("validated_each_step", "batch_norm dropout clip"),
)
