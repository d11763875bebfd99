// RUN: rockfuse opt %s --pass emit_kernels | FileCheck %s

// Four waves of 64 lanes stage tiles through LDS, multiply them, and run the epilogue on the
// accumulators.

// CHECK: gpu.module @device attributes {rock.launch = {{.*}}threads = 256
// CHECK: gpu.func @matmul_exp
// CHECK: rocdl.raw.ptr.buffer.load
// CHECK: llvm.store {{.*}}!llvm.ptr<3>
// CHECK: rocdl.s.barrier
// CHECK: llvm.load {{.*}}!llvm.ptr<3>
// CHECK: mfma
// CHECK: math.exp {{.*}}xf32>
// CHECK: rocdl.raw.ptr.buffer.store
// CHECK: llvm.mlir.global internal @lds

!square = tensor<1x64x64xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func private @matmul_exp(%a: !square, %c: !square) attributes {
      fused = ["matmul", "exp"], plan = {order = [0, 1, 2], swapped = false},
      config = {block_m = 32, block_n = 32, block_k = 32, waves_m = 2, waves_n = 2}} {
    %0 = "rock.gemm"(%a, %a) {precision = "f16"} : (!square, !square) -> !square
    %1 = math.exp %0 : !square
    "rock.store"(%1, %c) {space = []} : (!square, !square) -> ()
    return
  }
}
