// RUN: rockfuse opt %s --pass place_concats | FileCheck %s

// The results of GEMMs get places in one tree, whose branch is the prefix that the third reads.
// The second GEMM reads the first one's result in its place, and the tree is the output itself.

// CHECK: %[[A:.+]] = "rock.gemm"
// CHECK: %[[PLACED_A:.+]] = "rock.copy"(%[[A]])
// CHECK: %[[B:.+]] = "rock.gemm"(%[[PLACED_A]], %[[PLACED_A]])
// CHECK: %[[PLACED_B:.+]] = "rock.copy"(%[[B]])
// CHECK: %[[AB:.+]] = "rock.concat"(%[[PLACED_A]], %[[PLACED_B]])
// CHECK: %[[C:.+]] = "rock.gemm"(%[[AB]], %[[AB]])
// CHECK: %[[PLACED_C:.+]] = "rock.copy"(%[[C]])
// CHECK: %[[ABC:.+]] = "rock.concat"(%[[AB]], %[[PLACED_C]])
// CHECK: "rock.output"(%[[ABC]])

// Inputs would each take a kernel to place, so their reader picks among them.

// CHECK: %[[LEFT:.+]] = "rock.transform"{{.*}}after = 64 : i64, axis = 2 : i64, before = 0 : i64, fill = -0.0
// CHECK: %[[RIGHT:.+]] = "rock.transform"{{.*}}after = 0 : i64, axis = 2 : i64, before = 64
// CHECK: %[[SUM:.+]] = arith.addf %[[LEFT]], %[[RIGHT]]
// CHECK: math.exp %[[SUM]]

!one = tensor<1x64x64xf16>
!two = tensor<1x64x128xf16>
!three = tensor<1x64x192xf16>
#layout = {order = [0, 1, 2], block = 1}
module attributes {rock.options = {target = "gfx942"}} {
  func.func @main() {
    %x = "rock.input"() {name = "x", interface = {shape = [1, 64, 64], layout = #layout}} : () -> !one
    %a = "rock.gemm"(%x, %x) {precision = "f16"} : (!one, !one) -> !one
    %b = "rock.gemm"(%a, %a) {precision = "f16"} : (!one, !one) -> !one
    %ab = "rock.concat"(%a, %b) {axis = 2} : (!one, !one) -> !two
    %c = "rock.gemm"(%ab, %ab) {precision = "f16"} : (!two, !two) -> !one
    %abc = "rock.concat"(%ab, %c) {axis = 2} : (!two, !one) -> !three
    %y = "rock.copy"(%abc) : (!three) -> !three
    "rock.output"(%y) {name = "y", interface = {shape = [1, 64, 192], layout = #layout}} : (!three) -> ()

    %xx = "rock.concat"(%x, %x) {axis = 2} : (!one, !one) -> !two
    %exp = math.exp %xx : !two
    %z = "rock.copy"(%exp) : (!two) -> !two
    "rock.output"(%z) {name = "z", interface = {shape = [1, 64, 128], layout = #layout}} : (!two) -> ()
    return
  }
}
