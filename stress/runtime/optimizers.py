"""The runtime's graph optimizers by name, and the settings that are known to cure wrong answers."""

DISABLED = "optimization.disable_specified_optimizers"
CURING_SETTINGS = ("session.x64quantprecision", "session.disable_prepacking")
# A release ignores those that it lacks. The ones that many others depend on come last.
NAMES = """
    Pad_Fusion DivMulFusion GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion
    ConvMulFusion ConvBNFusion MatMul_BatchNormalization_Fusion FuseReluClip ClipQuantRewrite
    ReluQuantRewrite LabelEncoderFusion NoopElimination CastChainElimination CastElimination
    ExpandElimination UnsqueezeElimination PreShapeNodeElimination EliminateSlice EliminateDropout
    EliminateIdentity DoubleQDQPairsRemover MatMulAddFusion ReshapeFusion WeightBiasQuantization
    WhereDummyDq QDQPropagationTransformer QDQS8ToU8Transformer QDQFinalCleanupTransformer
    Avx2WeightS8ToU8Transformer DQMatMulNBitsFusion MatMulNBitsFusion MatMulNBitsMlpFusion
    MatMulNBitsQkvFusion MatMulNBitsQLoRAFusion GemmActivationFusion MatMulActivationFusion
    MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion ConvActivationFusion
    ConvAddActivationFusion BiasGeluFusion FastGeluFusion QuickGeluFusion SwiGluFusion
    GeluApproximation GeluFusion GeluFusionL1 GeluFusionL2 BiasSkipLayerNormFusion
    SkipLayerNormFusion EmbedLayerNormFusion AttentionFusion GroupQueryAttentionFusion
    GroupQueryAttentionPreNormFusion GqaValueLayoutTransformer SimplifiedLayerNormFusion
    LayerNormFusion LayerNormFusionL1 LayerNormFusionL2 BiasSoftmaxFusion BiasDropoutFusion
    GatherToSliceFusion GatherToSplitFusion GatherSliceToSplitFusion SliceConcatToSpaceToDepthFusion
    MatMulScaleFusion MatmulTransposeFusion STFTDecomposition NchwcTransformer NhwcTransformer
    FuseFp16InitializerToFp32NodeTransformer QDQSelectorActionTransformer
    TransposeOptimizer_CPUExecutionProvider TransposeOptimizer EnsureUniqueDQForNodeUnit
    CommonSubexpressionElimination ConstantSharing ConstantFolding Level1_RuleBasedTransformer
    Level2_RuleBasedTransformer
"""
OPTIMIZERS = NAMES.split()
