// RUN: rockfuse opt %s --pass add_size_alternatives | FileCheck %s

// With few rows, a long product leaves most of the chip idle. Those calls split K, into a buffer
// that takes no memory in the others. The kernel itself keeps the tiles for many rows.

// CHECK: "rock.alloc"() {only_if =
// CHECK: call @matmul(%arg0, %arg1, %arg2)
// CHECK-NEXT: "rock.alternative"
// CHECK-NEXT: call @[[V:matmul_v[0-9]]]_parts(%arg0, %arg1, %[[PARTIALS:[0-9]+]])
// CHECK-NEXT: call @[[V]]_sum(%arg0, %arg1, %[[PARTIALS]], %arg2)
// CHECK: when = [{limit = {{[0-9]+}} : i64, name = "at_most", size = {open = "64*m[1:65536]"}}]
// CHECK: func.func private @matmul(
// CHECK-NEXT: "rock.gemm"{{.*}}tiles =
// CHECK: func.func private @[[V]]_sum(
// CHECK-NOT: rock.gemm
// CHECK: "rock.reduce"

!a = tensor<1x65536x8192xf16, [1, {open = "m[1:65536]"}, 8192]>
!b = tensor<1x64x8192xf16>
!c = tensor<1x65536x64xf16, [1, {open = "m[1:65536]"}, 64]>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !a, %b: !b, %c: !c) {
    call @matmul(%a, %b, %c) : (!a, !b, !c) -> ()
    return
  }
  func.func private @matmul(%a: !a, %b: !b, %c: !c) attributes {fused = ["matmul"]} {
    %0 = "rock.gemm"(%a, %b) {precision = "f16"} : (!a, !b) -> !c
    "rock.store"(%0, %c) {space = []} : (!c, !c) -> ()
    return
  }
}
