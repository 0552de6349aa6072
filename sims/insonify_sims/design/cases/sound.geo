// An elliptical steel shell full of water. Lengths in m.
SetFactory("OpenCASCADE");
Disk(1) = {0, 0, 0, 1.25, 1};
Disk(2) = {0, 0, 0, 1.2, 0.95};
Disk(3) = {0, 0, 0, 1.05, 0.8};
Disk(4) = {0, 0, 0, 1, 0.75};
Disk(5) = {0.4, 0, 0, 0.2};
// The parts are numbered from the outside in.
For part In {1:4}
  BooleanDifference(10 + part) = { Surface{part}; Delete; }{ Surface{part + 1}; };
EndFor
Coherence;

Physical Surface("wall") = {11, 13};
Physical Surface("control") = {12};
Physical Surface("water") = {14};
Physical Surface("quiet") = {5};
Physical Curve("outside") = CombinedBoundary{ Surface{:}; };
Physical Curve("inside") = CombinedBoundary{ Surface{14, 5}; };

MeshSize{ PointsOf{ Surface{11, 12, 13}; } } = 0.05;
MeshSize{ PointsOf{ Surface{5}; } } = 0.07;
