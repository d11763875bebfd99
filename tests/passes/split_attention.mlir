// RUN: rockfuse opt %s --pass split_attention | FileCheck %s

// One query against a long cache would leave the chip idle, so parts of the keys get workgroups of
// their own. Their outputs are weighed by their log-sum-exps.

// CHECK: "rock.attention"{{.*}}parts = [[PARTS:[0-9]+]] {{.*}} -> (tensor<[[PARTS]]x1x2x1x1x64xf32>,
// CHECK: "rock.reduce"{{.*}}kind = "max"
// CHECK: math.exp
// CHECK: "rock.reduce"{{.*}}kind = "sum"
// CHECK: arith.divf

!query = tensor<1x2x1x1x64xf16>
!cache = tensor<1x2x1x8192x64xf16>
!column = tensor<1x2x1x1x1xf32>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%q: !query, %k: !cache) -> !query {
    %y:3 = "rock.attention"(%q, %k, %k) {direction = "forward", attention = {scale = 1.0},
        precision = "f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>,
        resultSegmentSizes = array<i32: 1, 1, 1>}
        : (!query, !cache, !cache) -> (!query, !column, !column)
    return %y#0 : !query
  }
}
