// RUN: rockfuse opt %s --pass outline_kernels --pass merge_kernels | FileCheck %s

// A row's maximum is used in that row alone, so one kernel finds and subtracts it, and it is never
// stored. The store lies at the terms.

// CHECK-LABEL: func.func @main
// CHECK-COUNT-1: rock.alloc
// CHECK-NOT: rock.alloc
// CHECK: call
// CHECK-NOT: call
// CHECK: func.func private
// CHECK: "rock.reduce"
// CHECK: arith.subf
// CHECK: "rock.store"{{.*}}terms = true
// CHECK-NOT: func.func

module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = {shape = [64, 64], layout = {order = [0, 1], block = 1}}}
        : () -> tensor<64x64xf32>
    %peak = "rock.reduce"(%x) {kind = "max", axes = 1} : (tensor<64x64xf32>) -> tensor<64xf32>
    %spread = "rock.transform"(%peak)
        {chain = [{kind = "merge", axis = 1, count = 0}, {kind = "broadcast", axis = 1, size = 64}]}
        : (tensor<64xf32>) -> tensor<64x64xf32>
    %y = arith.subf %x, %spread : tensor<64x64xf32>
    "rock.output"(%y) {name = "y", interface = {shape = [64, 64], layout = {order = [0, 1], block = 1}}}
        : (tensor<64x64xf32>) -> ()
    return
  }
}

// -----

// Here each row needs every row's maximum, so the kernels stay apart.

// CHECK-LABEL: func.func @main
// CHECK-COUNT-2: call
// CHECK-NOT: terms

module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = {shape = [64, 64], layout = {order = [0, 1], block = 1}}}
        : () -> tensor<64x64xf32>
    %peak = "rock.reduce"(%x) {kind = "max", axes = 1} : (tensor<64x64xf32>) -> tensor<64xf32>
    %spread = "rock.transform"(%peak)
        {chain = [{kind = "merge", axis = 0, count = 0}, {kind = "broadcast", axis = 0, size = 64}]}
        : (tensor<64xf32>) -> tensor<64x64xf32>
    %y = arith.subf %x, %spread : tensor<64x64xf32>
    "rock.output"(%y) {name = "y", interface = {shape = [64, 64], layout = {order = [0, 1], block = 1}}}
        : (tensor<64x64xf32>) -> ()
    return
  }
}
