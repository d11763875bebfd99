// RUN: rockfuse opt %s --pass plan_recurrences --pass outline_kernels --pass add_step_kernels | FileCheck %s

// This layer is planned as a grid, though nobody asked for one. A device that lacks room for the
// grid gets a kernel that is launched for each step, and reads the same weights.

// CHECK: call @[[GRID:rnn_[0-9a-f]+]](%[[WEIGHTS:[0-9]+]],{{.*}}xi64>
// CHECK-NEXT: "rock.alternative"
// CHECK-NEXT: call @[[GRID]]_step(%[[WEIGHTS]],
// CHECK: when = [{name = "no_room"}]
// CHECK: func.func private @[[GRID]](
// CHECK: solver = "rnn_grid"
// CHECK: func.func private @[[GRID]]_step(
// CHECK: solver = "rnn_step"

!weights = tensor<1x1x1024x1x1024xf16>
!state = tensor<2x1x1x1024xf32>
!sequence = tensor<50x2x1x1x1024xf16>
!units = tensor<1x1024xf32>
#port = {shape = [50, 2, 1, 1, 1024], layout = {order = [0, 1, 2, 3, 4], block = 1}}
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
    }) {reverse = [false], strategy = "auto",
        operandSegmentSizes = array<i32: 1, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0>}
        : (!weights, !state, !sequence) -> (!state, !sequence) loc("rnn")
    "rock.output"(%y) {name = "y", interface = #port} : (!sequence) -> ()
    return
  }
}
