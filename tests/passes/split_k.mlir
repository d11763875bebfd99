// RUN: rockfuse opt %s --pass split_k | FileCheck %s

// One tile with a long K would leave the chip idle, so parts of K become batches with f32 results,
// which a reduction adds up. A product with tiles enough stays whole.

// CHECK: "rock.gemm"{{.*}} -> tensor<[[SPLITS:[0-9]+]]x64x64xf32>
// CHECK: "rock.reduce"{{.*}}kind = "sum"{{.*}}(tensor<1x64x64x[[SPLITS]]xf32>) -> tensor<1x64x64xf16>
// CHECK: "rock.gemm"(%arg1, %arg1) {{.*}} -> tensor<1x4096x4096xf16>
// CHECK-NOT: rock.reduce

!long = tensor<1x64x16384xf16>
!tall = tensor<1x4096x256xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !long, %b: !tall) -> (tensor<1x64x64xf16>, tensor<1x4096x4096xf16>) {
    %few = "rock.gemm"(%a, %a) {precision = "f16"} : (!long, !long) -> tensor<1x64x64xf16>
    %many = "rock.gemm"(%b, %b) {precision = "f16"} : (!tall, !tall) -> tensor<1x4096x4096xf16>
    return %few, %many : tensor<1x64x64xf16>, tensor<1x4096x4096xf16>
  }
}
