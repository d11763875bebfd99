// RUN: rockfuse opt %s --pass plan_attention | FileCheck %s

// Rows of 8 halves are one load each, and stay where they are. Those of 6 are copied with two zeros,
// which the result then loses again.

// CHECK: %[[PADDED:.*]] = "rock.transform"(%arg1) {chain = [{after = 2 : i64, axis = 4
// CHECK: %[[VALUE:.*]] = "rock.copy"(%[[PADDED]])
// CHECK: %[[RESULTS:.*]]:3 = "rock.attention"(%arg0, %arg0, %[[VALUE]]) {{.*}}precision = "f16"
// CHECK: "rock.transform"(%[[RESULTS]]#0) {{.*}}"slice"{{.*}} -> tensor<1x2x1x5x6xf16>

!even = tensor<1x2x1x5x8xf16>
!odd = tensor<1x2x1x5x6xf16>
!column = tensor<1x2x1x5x1xf32>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%x: !even, %v: !odd) -> !odd {
    %y:3 = "rock.attention"(%x, %x, %v) {direction = "forward", attention = {scale = 1.0},
        operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 1, 1>} : (!even, !even, !odd) -> (!odd, !column, !column)
    return %y#0 : !odd
  }
}
