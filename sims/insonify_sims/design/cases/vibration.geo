// The upper half of an empty steel cylinder in air, beside a source. Lengths in m.
SetFactory("OpenCASCADE");
radii[] = {2.7, 2, 1, 0.8, 0.5, 0.4};
Rectangle(20) = {-3, 0, 0, 6, 3};
Disk(21) = {-1.5, 0, 0, 0.1};
For ring In {1:5}
  Disk(30) = {0, 0, 0, radii[ring - 1]};
  Disk(31) = {0, 0, 0, radii[ring]};
  BooleanDifference(32) = { Surface{30}; Delete; }{ Surface{31}; Delete; };
  BooleanDifference(33) = { Surface{32}; Delete; }{ Surface{21}; };
  BooleanIntersection(ring) = { Surface{33}; Delete; }{ Surface{20}; };
EndFor
Recursive Delete{ Surface{20, 21}; }
Coherence;

Physical Surface("layer") = {1};
Physical Surface("air") = {2};
Physical Surface("skin") = {3};
Physical Surface("control") = {4};
Physical Surface("lining") = {5};
Physical Curve("source") = Curve In BoundingBox{-1.61, -0.01, -1, -1.39, 0.11, 1};
Physical Curve("symmetry") = Curve In BoundingBox{-1.01, -0.01, -1, 1.01, 0.01, 1};

MeshSize{:} = 0.11;
MeshSize{ PointsOf{ Surface{3}; } } = 0.07;
MeshSize{ PointsOf{ Surface{4, 5}; } } = 0.04;
MeshSize{ Point In BoundingBox{-1.61, -0.01, -1, -1.39, 0.11, 1} } = 0.04;
