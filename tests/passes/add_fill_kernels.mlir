// RUN: rockfuse opt %s --pass add_fill_kernels | FileCheck %s

// Atomics combine with what memory holds, so the result of a maximum starts as the least integer.

// CHECK: call @scatter_fill(%arg2)
// CHECK-NEXT: call @scatter(%arg0, %arg1, %arg2)
// CHECK: func.func private @scatter_fill(
// CHECK-NEXT: arith.constant dense<-2147483648>
// CHECK: "rock.store"

!terms = tensor<1x4000x1xi32>
!rows = tensor<1x4000xi64>
!maxima = tensor<1x1000x1xi32>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%terms: !terms, %rows: !rows, %maxima: !maxima) {
    call @scatter(%terms, %rows, %maxima) : (!terms, !rows, !maxima) -> ()
    return
  }
  func.func private @scatter(%terms: !terms, %rows: !rows, %maxima: !maxima) attributes {fused = ["scatter"]} {
    %0 = "rock.scatter"(%terms, %rows) {kind = "max"} : (!terms, !rows) -> !maxima
    "rock.store"(%0, %maxima) {space = []} : (!maxima, !maxima) -> ()
    return
  }
}
