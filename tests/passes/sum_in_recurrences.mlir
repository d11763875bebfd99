// RUN: rockfuse opt %s --pass sum_in_recurrences | FileCheck %s

// A sum of an output over steps and batch becomes a state, and a sum of its last value.

// CHECK: %[[RNN:.+]]:3 = "rock.rnn"
// CHECK-NEXT: ^bb0(%{{.+}}: tensor<1x32xf32>, %[[TOTAL:.+]]: tensor<1x32xf32>, %{{.+}}: tensor<1x32xf32>):
// CHECK: %[[NEXT:.+]] = arith.addf
// CHECK-NEXT: %[[SUM:.+]] = arith.addf %[[TOTAL]], %[[NEXT]]
// CHECK-NEXT: gpu.yield %[[NEXT]], %[[SUM]], %[[NEXT]]
// CHECK: %[[TERMS:.+]] = "rock.transform"(%[[RNN]]#1) {{.*}} -> tensor<1x1x32x1x2xf32>
// CHECK: "rock.reduce"(%[[TERMS]])

!weights = tensor<1x1x32x1x32xf16>
!state = tensor<2x1x1x32xf32>
!sequence = tensor<3x2x1x1x32xf16>
!terms = tensor<1x1x32x3x2xf16>
!units = tensor<1x32xf32>
module attributes {rock.options = {target = "gfx942", sum_in_recurrences = "always"}} {
  func.func @main(%w: !weights, %start: !state, %x: !sequence) -> tensor<1x1x32xf16> {
    %final, %y = "rock.rnn"(%w, %start, %x) ({
    ^step(%h: !units, %x_t: !units):
      %p = "rock.product"(%h) {weights = 0} : (!units) -> !units
      %next = arith.addf %x_t, %p : !units
      gpu.yield %next, %next : !units, !units
    }) {reverse = [false],
        operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 0, 0, 1, 0, 0, 0>}
        : (!weights, !state, !sequence) -> (!state, !sequence)
    %terms = "rock.transform"(%y) {chain = [{kind = "permute", order = [2, 3, 4, 0, 1]}]}
        : (!sequence) -> !terms
    %sum = "rock.reduce"(%terms) {kind = "sum", axes = 2} : (!terms) -> tensor<1x1x32xf16>
    return %sum : tensor<1x1x32xf16>
  }
}
