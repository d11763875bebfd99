// RUN: rockfuse opt %s --pass apply_choices | FileCheck %s

// The test's tuning database knows this product with an exp as its epilogue. The same product
// without one has another key.

// CHECK: "rock.gemm"(%arg0, %arg1) {tiles = {block_k = 32 : i64, block_m = 32 : i64
// CHECK: "rock.gemm"(%arg1, %arg0) :

!square = tensor<1x64x64xf16>
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%a: !square, %b: !square) -> (!square, !square) {
    %known = "rock.gemm"(%a, %b) : (!square, !square) -> !square
    %e = math.exp %known : !square
    %unknown = "rock.gemm"(%b, %a) : (!square, !square) -> !square
    return %e, %unknown : !square, !square
  }
}
