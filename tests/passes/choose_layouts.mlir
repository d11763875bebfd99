// RUN: rockfuse opt %s --pass choose_layouts | FileCheck %s

// A convolution's result becomes channels-last, and elementwise work keeps that order. Only the
// consumer that asks for NCHW sees it through a view.

// CHECK: %[[CONV:.+]] = "rock.conv"
// CHECK: %[[NHWC:.+]] = "rock.transform"(%[[CONV]]) {{.*}}order = [0, 2, 3, 1]
// CHECK: %[[STORED:.+]] = "rock.copy"(%[[NHWC]])
// CHECK: %[[EXP:.+]] = math.exp %[[STORED]] : tensor<2x5x6x16xf32>
// CHECK: %[[NCHW:.+]] = "rock.transform"(%[[EXP]]) {{.*}}order = [0, 3, 1, 2]
// CHECK: return %[[NCHW]]

#valid = {strides = [1, 1], dilations = [1, 1], pads_before = [0, 0], pads_after = [0, 0]}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main(%x: tensor<2x8x7x8xf32>, %w: tensor<16x8x3x3xf32>) -> tensor<2x16x5x6xf32> {
    %y = "rock.conv"(%x, %w) {geometry = #valid}
        : (tensor<2x8x7x8xf32>, tensor<16x8x3x3xf32>) -> tensor<2x16x5x6xf32>
    %e = math.exp %y : tensor<2x16x5x6xf32>
    return %e : tensor<2x16x5x6xf32>
  }
}
