// RUN: rockfuse opt %s --pass plan_recurrences --pass outline_kernels --pass mark_reuse | FileCheck %s

// The rnn allows its output over its sequence, and the kernel reads and writes both in one order.
// So the kernel's last argument may take the memory of the one before.

// CHECK: %arg1: tensor<3x2x1x1x256xf16>, %arg2: tensor<3x2x1x1x256xf16>)
// CHECK-SAME: aliased = [1, 2]
// CHECK-SAME: reuses = {{\[}}[1, 2]]

!weights = tensor<1x1x256x1x256xf16>
!state = tensor<2x1x1x256xf32>
!sequence = tensor<3x2x1x1x256xf16>
!units = tensor<1x256xf32>
#port = {shape = [3, 2, 1, 1, 256], layout = {order = [0, 1, 2, 3, 4], block = 1}}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %w = "rock.constant"() {name = "w", packing = []} : () -> !weights
    %start = arith.constant dense<0.0> : !state
    %x = "rock.input"() {name = "x", interface = #port} : () -> !sequence
    %final, %y = "rock.rnn"(%w, %start, %x) ({
    ^step(%h: !units, %x_t: !units):
      %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
      %next = arith.addf %x_t, %p : !units
      gpu.yield %next, %next : !units, !units
    }) {reverse = [false], strategy = "batch", reuses = [[0, 0]],
        operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
        : (!weights, !state, !sequence) -> (!state, !sequence)
    "rock.output"(%y) {name = "y", interface = #port} : (!sequence) -> ()
    return
  }
}
