// RUN: rockfuse opt %s --pass outline_kernels --pass alternate_directions | FileCheck %s

// The wide tensor has 51 MB, and this chip's cache 8 MiB. So one of the two kernels runs backwards.

// CHECK: descends = true
// CHECK-NOT: descends

#port = {shape = [1, 100000, 32], layout = {order = [0, 1, 2], block = 1}}
module attributes {rock.options = {target = "gfx90a"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = #port} : () -> tensor<1x100000x32xf32>
    %up = "rock.constant"() {name = "up", packing = []} : () -> tensor<1x128x32xf32>
    %down = "rock.constant"() {name = "down", packing = []} : () -> tensor<1x32x128xf32>
    %wide = "rock.gemm"(%x, %up) {precision = "f32"}
        : (tensor<1x100000x32xf32>, tensor<1x128x32xf32>) -> tensor<1x100000x128xf32>
    %y = "rock.gemm"(%wide, %down) {precision = "f32"}
        : (tensor<1x100000x128xf32>, tensor<1x32x128xf32>) -> tensor<1x100000x32xf32>
    "rock.output"(%y) {name = "y", interface = #port} : (tensor<1x100000x32xf32>) -> ()
    return
  }
}
