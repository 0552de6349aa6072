// A quarter of a box of air with rigid walls, closed by a panel. Lengths in mm.
SetFactory("OpenCASCADE");
Box(1) = {0, 0, 250, 200, 150, 20};
Box(2) = {0, 0, 0, 200, 150, 250};
Box(3) = {0, 0, 30, 50, 50, 70};
BooleanDifference(4) = { Volume{2}; Delete; }{ Volume{3}; };
Coherence;

Physical Volume("panel") = {1};
Physical Volume("air") = {4};
Physical Volume("ear") = {3};
Physical Surface("top") = Surface In BoundingBox{-1, -1, 269, 201, 151, 271};
Physical Surface("rim") = Surface In BoundingBox{199, -1, 249, 201, 151, 271};
Physical Surface("rim") += Surface In BoundingBox{-1, 149, 249, 201, 151, 271};
Physical Surface("x = 0") = Surface In BoundingBox{-1, -1, 249, 1, 151, 271};
Physical Surface("y = 0") = Surface In BoundingBox{-1, -1, 249, 201, 1, 271};

MeshSize{:} = 100;
MeshSize{ PointsOf{ Volume{1}; } } = 30;
