// RUN: rockfuse opt %s --pass apply_solvers | FileCheck %s

// An implicit GEMM reads im2col as a view: m = 2 * 16 * 16 pixels, and k = 3 * 3 * 64.
// A depthwise convolution has too short a sum for the matrix unit, and becomes a reduction.

// CHECK-NOT: rock.conv
// CHECK: %[[IM2COL:.+]] = "rock.transform"(%arg0) {{.*}}"pad"{{.*}}"embed"{{.*}} -> tensor<1x512x576xf16>
// CHECK: "rock.gemm"(%[[IM2COL]], %{{.+}}) {precision = "f16", solver = "implicit_gemm"}
// CHECK: arith.mulf
// CHECK: "rock.reduce"{{.*}}kind = "sum", solver = "direct"
// CHECK-NOT: rock.conv

!image = tensor<2x64x16x16xf16>
#dense = {strides = [1, 1], dilations = [1, 1], pads_before = [1, 1], pads_after = [1, 1]}
#depthwise = {strides = [1, 1], dilations = [1, 1], pads_before = [1, 1], pads_after = [1, 1],
              groups = 64}
module attributes {rock.options = {target = "gfx942", helper_kernels = false}} {
  func.func @main(%x: !image, %w: tensor<64x64x3x3xf16>, %v: tensor<64x1x3x3xf16>) -> !image {
    %y = "rock.conv"(%x, %w) {geometry = #dense} : (!image, tensor<64x64x3x3xf16>) -> !image
    %z = "rock.conv"(%y, %v) {geometry = #depthwise} : (!image, tensor<64x1x3x3xf16>) -> !image
    return %z : !image
  }
}
