name: fp32 # plain 32-bit floats
backend: auto # auto, emulated, torch, te (TransformerEngine) or msamp (MS-AMP)
level: null # null, O1, O2 or O3: MS-AMP's storage levels, for fp8 and fp8_current
