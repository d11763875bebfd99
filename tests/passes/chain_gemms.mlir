// RUN: rockfuse opt %s --pass outline_kernels --pass chain_gemms | FileCheck %s

// Each row of the second product needs only its own row of the first, so one kernel calls both.

// CHECK-LABEL: func.func @main
// CHECK: call @[[CHAIN:[a-z0-9_]+]]
// CHECK-NOT: call
// CHECK: func.func private @[[CHAIN]]
// CHECK-NEXT: call @{{.*}}_link(%arg0, %arg1, %arg3)
// CHECK-NEXT: call @{{.*}}_link(%arg3, %arg2, %arg4)
// CHECK-COUNT-2: link = true

#port = {shape = [1, 800, 32], layout = {order = [0, 1, 2], block = 1}}
module attributes {rock.options = {target = "gfx942", chain_gemms = "always"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = #port} : () -> tensor<1x800x32xf32>
    %up = "rock.constant"() {name = "up", packing = []} : () -> tensor<1x128x32xf32>
    %down = "rock.constant"() {name = "down", packing = []} : () -> tensor<1x32x128xf32>
    %wide = "rock.gemm"(%x, %up) {precision = "f32"}
        : (tensor<1x800x32xf32>, tensor<1x128x32xf32>) -> tensor<1x800x128xf32>
    %y = "rock.gemm"(%wide, %down) {precision = "f32"}
        : (tensor<1x800x128xf32>, tensor<1x32x128xf32>) -> tensor<1x800x32xf32>
    "rock.output"(%y) {name = "y", interface = #port} : (tensor<1x800x32xf32>) -> ()
    return
  }
}
