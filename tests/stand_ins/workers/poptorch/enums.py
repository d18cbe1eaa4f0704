from enum import IntEnum

CommGroupType = IntEnum("CommGroupType", "All Consecutive Orthogonal NoGrouping", start=0)
VariableRetrievalMode = IntEnum("VariableRetrievalMode", "OnePerGroup AllReduceReplicas AllReplicas", start=0)
OutputMode = IntEnum("OutputMode", "Final EveryN All Sum Default", start=0)
ReductionType = IntEnum("ReductionType", "Sum Mean NoReduction", start=0)
