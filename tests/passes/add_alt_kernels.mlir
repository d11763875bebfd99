// RUN: rockfuse opt %s --pass add_alt_kernels | FileCheck %s

// gfx90a's f16 MFMA flushes subnormals, so an f16 GEMM gets a twin that multiplies as bf16.

// CHECK: call @matmul(%arg0, %arg1)
// CHECK-NEXT: "rock.alternative"
// CHECK-NEXT: call @matmul_alt(%arg0, %arg1)
// CHECK: when = [{default = true, name = "fp16_alt"}]
// CHECK: func.func private @matmul(
// CHECK-NEXT: precision = "f16"
// CHECK: func.func private @matmul_alt(
// CHECK-NEXT: precision = "bf16"

!square = tensor<1x64x64xf16>
module attributes {rock.options = {target = "gfx90a"}} {
  func.func @main(%a: !square, %c: !square) {
    call @matmul(%a, %c) : (!square, !square) -> ()
    return
  }
  func.func private @matmul(%a: !square, %c: !square) attributes {fused = ["matmul"]} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16", fp16_alt = true} : (!square, !square) -> !square
    "rock.store"(%0, %c) {space = []} : (!square, !square) -> ()
    return
  }
}
