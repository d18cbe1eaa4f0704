# conda env create -f environment.yml, from this folder.
# torch comes from PyPI, because conda-forge's torchvision lags behind its torch.
name: lockstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - hydra-core>=1.3.2,<1.4
      - omegaconf>=2.3,<2.4
      - torch>=2.9,<2.15
      - torchvision>=0.24
      - timm
      - deepspeed
      - wandb
      - --editable .
# The vendors' stacks need their hardware, and Lockstep runs without them:
#   transformer-engine  PyPI, as transformer_engine[pytorch] with --no-build-isolation, or NVIDIA's NGC containers
#   msamp               built from github.com/Azure/MS-AMP; it needs torch 2.1, and so an environment of its own
#   apex                built from github.com/NVIDIA/apex, or github.com/Ascend/apex for the NPU; PyPI's apex is unrelated
