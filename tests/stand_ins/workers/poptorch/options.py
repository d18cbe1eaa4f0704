import torch

from poptorch.enums import CommGroupType, OutputMode, ReductionType


class _Training:
    accumulation, reduction = 1, ReductionType.Mean

    def gradientAccumulation(self, gradient_accumulation):
        self.accumulation = gradient_accumulation

    def accumulationAndReplicationReductionType(self, reduction_type):
        self.reduction = ReductionType(reduction_type)


class Options:
    iterations, replicas, input_groups = 1, 1, (CommGroupType.Consecutive, 1)
    output_mode, rounds, simulated = OutputMode.Final, False, False

    def __init__(self):
        self.Training, self.anchors = _Training(), {}

    def useIpuModel(self, use_model):
        self.simulated = use_model

    def randomSeed(self, random_seed):
        torch.manual_seed(random_seed)

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        self.rounds = auto_round_num_ipus

    def replicationFactor(self, replication_factor):
        self.replicas = replication_factor

    def deviceIterations(self, device_iterations):
        self.iterations = device_iterations

    def inputReplicaGrouping(self, input_group_size, input_group_type):
        if input_group_type == CommGroupType.All or self.replicas % input_group_size:
            raise ValueError("input_group_type cannot be All, and input_group_size must divide replication_factor")
        self.input_groups = (input_group_type, input_group_size)

    def outputMode(self, output_mode):
        self.output_mode = OutputMode(output_mode)

    def anchorTensor(self, short_name, long_name):
        self.anchors[short_name] = long_name
