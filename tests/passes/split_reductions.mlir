// RUN: rockfuse opt %s --pass split_reductions | FileCheck %s

// Two results of a million terms each are reduced in parts, and then over the parts.
// Many short rows fill the chip as they are.

// CHECK: "rock.reduce"{{.*}}kind = "max"{{.*}} -> tensor<[[PARTS:[0-9]+]]x2xf32>
// CHECK: "rock.reduce"{{.*}}kind = "max"{{.*}}(tensor<2x[[PARTS]]xf32>) -> tensor<2xf32>
// CHECK: "rock.reduce"(%arg1) {{.*}} -> tensor<4096xf32>
// CHECK-NOT: rock.reduce

module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%long: tensor<2x1048576xf32>, %short: tensor<4096x512xf32>)
      -> (tensor<2xf32>, tensor<4096xf32>) {
    %a = "rock.reduce"(%long) {kind = "max", axes = 1} : (tensor<2x1048576xf32>) -> tensor<2xf32>
    %b = "rock.reduce"(%short) {kind = "sum", axes = 1} : (tensor<4096x512xf32>) -> tensor<4096xf32>
    return %a, %b : tensor<2xf32>, tensor<4096xf32>
  }
}

// -----

// A moment needs all four partial moments of each part, which then merge.

// CHECK-LABEL: @main(%arg0: tensor<1048576xf32>)
// CHECK-DAG: %[[COUNT:.+]] = "rock.reduce"{{.*}}kind = "count"
// CHECK-DAG: %[[PIVOT:.+]] = "rock.reduce"{{.*}}kind = "pivot"
// CHECK-DAG: %[[OFFSET:.+]] = "rock.reduce"{{.*}}kind = "offset"
// CHECK-DAG: %[[DISTANCE:.+]] = "rock.reduce"{{.*}}kind = "squared_distance"
// CHECK: "rock.reduce"(%[[PIVOT]], %[[COUNT]], %[[OFFSET]], %[[DISTANCE]])
// CHECK-SAME: kind = "squared_distance"{{.*}} -> tensor<f32>

module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%x: tensor<1048576xf32>) -> tensor<f32> {
    %0 = "rock.reduce"(%x) {kind = "squared_distance", axes = 1}
        : (tensor<1048576xf32>) -> tensor<f32>
    return %0 : tensor<f32>
  }
}
