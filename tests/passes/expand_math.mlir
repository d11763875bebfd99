// RUN: rockfuse opt %s --pass expand_math | FileCheck %s

// There is no device math library. An exact exp becomes a polynomial, an approximate one the
// chip's instruction, and a square root LLVM's intrinsic.

// CHECK-LABEL: @exact
// CHECK-NOT: math.exp
// CHECK: math.fma
// CHECK-NOT: math.exp
// CHECK-LABEL: @approximate
// CHECK: llvm.amdgcn.exp2
// CHECK-LABEL: @root
// CHECK-NEXT: llvm.sqrt

module attributes {rock.options = {target = "gfx942"}} {
  gpu.module @device {
    gpu.func @exact(%x: f32) -> f32 {
      %0 = math.exp %x : f32
      gpu.return %0 : f32
    }
    gpu.func @approximate(%x: f32) -> f32 {
      %0 = math.exp %x fastmath<afn> : f32
      gpu.return %0 : f32
    }
    gpu.func @root(%x: f32) -> f32 {
      %0 = math.sqrt %x : f32
      gpu.return %0 : f32
    }
  }
}
