// RUN: rockfuse opt %s --pass expand_scatters | FileCheck %s

// Few terms are compared with each result's row.
// CHECK: arith.cmpi eq
// CHECK: "rock.reduce"{{.*}}sparse = true

// A maximum of integers is the same in any order, so it stays, and will use atomics.
// CHECK: "rock.scatter"{{.*}}kind = "max"

// Rows under 1000 are two digits. Runs of 32 terms make 125 partial sums, and those make 4.
// CHECK: "rock.histogram"{{.*}}shift = 31 {{.*}} -> tensor<1x16x256xi32>
// CHECK-NEXT: "rock.distribute"
// CHECK-NEXT: "rock.histogram"{{.*}}shift = 39
// CHECK-NEXT: "rock.distribute"
// CHECK: "rock.search"{{.*}} -> tensor<1x1001xi32>
// CHECK: "rock.segment_reduce"{{.*}} -> tensor<1x1000x8xf32>
// CHECK: "rock.segment_reduce"{{.*}} -> tensor<1x125x8xf32>
// CHECK: "rock.segment_reduce"{{.*}} -> tensor<1x4x8xf32>
// CHECK: arith.truncf
// CHECK-NOT: "rock.scatter"

#port = {shape = [1, 1000, 8], layout = {order = [0, 1, 2], block = 1}}
!sums = tensor<1x1000x8xf16>
!maxima = tensor<1x1000x8xi32>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%few: tensor<1x4x8xf16>, %few_rows: tensor<1x4xi64>, %integers: tensor<1x4000x8xi32>,
                  %many: tensor<1x4000x8xf16>, %rows: tensor<1x4000xi64>) {
    %0 = "rock.scatter"(%few, %few_rows) {kind = "sum"} : (tensor<1x4x8xf16>, tensor<1x4xi64>) -> !sums
    %1 = "rock.scatter"(%integers, %rows) {kind = "max"} : (tensor<1x4000x8xi32>, tensor<1x4000xi64>) -> !maxima
    %2 = "rock.scatter"(%many, %rows) {kind = "sum"} : (tensor<1x4000x8xf16>, tensor<1x4000xi64>) -> !sums
    "rock.output"(%0) {name = "a", interface = #port} : (!sums) -> ()
    "rock.output"(%1) {name = "b", interface = #port} : (!maxima) -> ()
    "rock.output"(%2) {name = "c", interface = #port} : (!sums) -> ()
    return
  }
}
