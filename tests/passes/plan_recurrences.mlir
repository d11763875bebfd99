// RUN: rockfuse opt %s --pass plan_recurrences | FileCheck %s

// A grid rnn gets its weights in rows by workgroup, a buffer through which workgroups exchange the
// state, and counters for their barrier. The slots are written as release 0.1 wrote them.

// CHECK: %[[ROWS:.+]] = "rock.copy"
// CHECK: %[[EXCHANGE:.+]] = "rock.alloc"() : () -> tensor<2x{{[0-9]+}}x256xf16>
// CHECK: %[[COUNTERS:.+]] = "rock.alloc"() {signals = true}
// CHECK: "rock.rnn"(%[[ROWS]], %arg1, %arg2, %[[EXCHANGE]], %[[COUNTERS]])
// CHECK: config = {{.*}}strategy = "grid"{{.*}}precision = "f16"{{.*}}solver = "rnn_grid"

!weights = tensor<1x1x256x1x256xf16>
!state = tensor<2x1x1x256xf32>
!sequence = tensor<3x2x1x1x256xf16>
!units = tensor<1x256xf32>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%stored: !weights, %start: !state, %x: !sequence) -> !sequence {
    %w = "rock.transform"(%stored) {chain = [{kind = "permute", order = [0, 1, 4, 3, 2]}]}
        : (!weights) -> !weights
    %final, %y = "rock.rnn"(%w, %start, %x) ({
    ^step(%h: !units, %x_t: !units):
      %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
      %next = arith.addf %x_t, %p : !units
      gpu.yield %next, %next : !units, !units
    }) {reverse = [false], strategy = "grid",
        operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
        : (!weights, !state, !sequence) -> (!state, !sequence)
    return %y : !sequence
  }
}
