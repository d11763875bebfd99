// RUN: rockfuse opt %s --pass fuse_rnn_inputs | FileCheck %s

// The GEMM that feeds an rnn becomes its last weights and its last sequence. The bias stays.

// CHECK-NOT: rock.gemm
// CHECK: %[[WEIGHTS:.+]] = "rock.transform"(%arg3) {{.*}} -> tensor<1x1x32x1x8xf16>
// CHECK: %[[INPUT:.+]] = "rock.transform"(%arg2) {{.*}} -> tensor<3x2x1x1x8xf16>
// CHECK: "rock.rnn"(%arg0, %[[WEIGHTS]], %arg1, %arg4, %[[INPUT]])
// CHECK-NEXT: tensor<1x8xf32>):
// CHECK: input_added_to = 0

!weights = tensor<1x1x32x1x32xf16>
!state = tensor<2x1x1x32xf32>
!tokens = tensor<1x6x8xf16>
!matrix = tensor<1x32x8xf16>
!sequence = tensor<3x2x1x1x32xf16>
!units = tensor<1x32xf32>
module attributes {rock.options = {target = "gfx942", fuse_rnn_inputs = "always"}} {
  func.func @main(%w: !weights, %start: !state, %x: !tokens, %m: !matrix, %bias: !sequence)
      -> !sequence {
    %product = "rock.gemm"(%x, %m) {precision = "f16"} : (!tokens, !matrix) -> tensor<1x6x32xf16>
    %gates = "rock.transform"(%product) {chain = [
        {kind = "unmerge", axis = 2, sizes = [1, 1, 32]}, {kind = "unmerge", axis = 1, sizes = [3, 2]},
        {kind = "unmerge", axis = 0, sizes = []}]} : (tensor<1x6x32xf16>) -> !sequence
    %fed = arith.addf %gates, %bias : !sequence
    %final, %y = "rock.rnn"(%w, %start, %fed) ({
    ^step(%h: !units, %fed_t: !units):
      %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
      %next = arith.addf %fed_t, %p : !units
      gpu.yield %next, %next : !units, !units
    }) {reverse = [false],
        operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 0, 0, 1, 0, 0, 0>}
        : (!weights, !state, !sequence) -> (!state, !sequence)
    return %y : !sequence
  }
}
